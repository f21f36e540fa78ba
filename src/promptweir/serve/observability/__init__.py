"""Sinks for decisions: the log, metrics, spans, the alert webhook and listeners. None of them blocks a request."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Literal

from starlette.requests import Request

from promptweir.core.detector import notify_listener
from promptweir.core.errors import CheckError, require_extra
from promptweir.core.verdict import Verdict, generate_verdict_id
from promptweir.enforcement.decision import Decision
from promptweir.enforcement.redaction import Redaction
from promptweir.serve.guard_manager import GuardManager, current_policy_name
from promptweir.serve.observability.alerts import AlertWebhook
from promptweir.serve.observability.decision_log import DecisionLog
from promptweir.serve.observability.metrics import ServiceMetrics

FORMAT_VERSION = 1
_MAX_LISTED_ENTRIES = 8
_LOGGED_EVIDENCE_FIELDS = ("layer", "reason", "message", "part", "span")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")

Stage = Literal["input", "probe", "output"]


class DecisionRecorder:
    def __init__(self, guard_manager: GuardManager, metrics: ServiceMetrics | None = None) -> None:
        settings = guard_manager.settings.serve
        self._guard_manager = guard_manager
        self.metrics = metrics or ServiceMetrics()
        self._decision_log = DecisionLog(settings.decision_log, self.metrics.dropped_records.labels("log").inc)
        webhook_url = settings.alert_webhook
        self._alert_webhook = (
            AlertWebhook(webhook_url.get_secret_value(), self.metrics.dropped_records.labels("alert").inc)
            if webhook_url
            else None
        )
        self._tracer = None
        if settings.otlp_endpoint:
            require_extra("otel", "opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http")
            from promptweir.serve.observability.tracing import DecisionTracer

            self._tracer = DecisionTracer(settings.otlp_endpoint)

    def reopen_log(self) -> None:
        self._decision_log.request_reopen()

    @asynccontextmanager
    async def run_sinks(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as exit_stack:
            await exit_stack.enter_async_context(self._decision_log.run_writer())
            if self._tracer:
                exit_stack.push_async_callback(asyncio.to_thread, self._tracer.close)
            if self._alert_webhook:
                await exit_stack.enter_async_context(self._alert_webhook.run_sender())
            yield

    def record_decision(
        self,
        request: Request,
        decision: Decision,
        *,
        stage: Stage = "input",
        started_at: float | None = None,
        is_final: bool = True,
    ) -> None:
        """The route is recorded as its path template, because a path parameter would make an unbounded metric label.

        `started_at` is a `time.perf_counter()` value. Listeners receive one verdict for each input, so `is_final` is
        False when the probe's verdict follows.
        """
        verdict, removed_parts, enforced = decision.verdict, decision.removed_parts, decision.action.value
        policy_name = current_policy_name.get()
        if verdict.policy != policy_name:  # the verdict of a failed check, a probe or a reply scanner
            verdict = replace(verdict, policy=policy_name)
        route, action = request.scope["route"].path_format, "error" if verdict.error else verdict.action.value
        elapsed_s = None if started_at is None else time.perf_counter() - started_at
        traceparent = _TRACEPARENT.fullmatch(request.headers.get("traceparent", ""))
        redactions = sorted(decision.redactions, key=lambda redaction: not redaction.is_new)
        new_redactions = [redaction for redaction in redactions if redaction.is_new]
        record = {
            "format_version": FORMAT_VERSION,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": verdict.id,
            "route": route,
            "stage": stage,
            "policy": policy_name,
            "action": action,
            "enforced": enforced,
            "shadow": decision.is_shadow,
            "score": round(verdict.score, 4),
            "category": verdict.category,
            "model_version": verdict.model_version,
            "evidence": [
                {name: getattr(evidence, name) for name in _LOGGED_EVIDENCE_FIELDS}
                for evidence in verdict.evidence[:_MAX_LISTED_ENTRIES]
            ],
            "unchecked": [asdict(part) for part in verdict.unchecked[:_MAX_LISTED_ENTRIES]],
            "removed": [{"message": part.message, "part": part.path} for part in removed_parts[:_MAX_LISTED_ENTRIES]],
            "redactions": [*map(_serialize_redaction, redactions[:_MAX_LISTED_ENTRIES])],
            "error": verdict.error,
            "duration_ms": None if elapsed_s is None else round(1e3 * elapsed_s, 2),
            "trace_id": traceparent and traceparent[1],
        }
        self._decision_log.write_record(record)
        self.metrics.count_decision(route, stage, action, enforced, verdict, elapsed_s)
        if self._tracer:
            self._tracer.record_span(record, traceparent[0] if traceparent else "")
        if self._alert_webhook and (verdict.blocked or new_redactions):
            self._alert_webhook.add_record(record)
        for redaction in new_redactions:
            self.metrics.redactions.labels(redaction.action, policy_name).inc()
            for listener in self._guard_manager.listeners:
                notify_listener(redaction.verdict, listener)
        if redactions and not verdict.blocked:
            for redaction in redactions[:_MAX_LISTED_ENTRIES]:
                for listener in self._guard_manager.block_listeners:
                    notify_listener(replace(redaction.verdict, id=verdict.id), listener)
            verdict = replace(verdict, id=generate_verdict_id())  # the request's id resolves to its redactions only
        if stage == "output":
            listeners = self._guard_manager.block_listeners if verdict.blocked else []
        else:
            listeners = self._guard_manager.listeners if is_final else []
        for listener in listeners:
            notify_listener(verdict, listener)

    def record_failure(self, request: Request, error: CheckError, *, stage: Stage = "input") -> Decision:
        verdict = Verdict.from_error(str(error), self._guard_manager.guard.model_version)
        decision = Decision.from_verdict(verdict, self._guard_manager.guard.settings.serve)
        self.record_decision(request, decision, stage=stage)
        return decision

    def record_http_error(self, code: str) -> None:
        self.metrics.http_errors.labels(code).inc()


def _serialize_redaction(redaction: Redaction) -> dict[str, object]:
    part, verdict = redaction.part, redaction.verdict
    return {
        "action": redaction.action,
        "message": part.message,
        "part": part.path,
        "id": verdict.id,
        "score": round(verdict.score, 4),
        "category": verdict.category,
    }
