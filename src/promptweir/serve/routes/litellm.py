"""LiteLLM's generic guardrail API. A verdict is always a 200, because LiteLLM treats any other status as a failure."""

import time
from dataclasses import dataclass, field
from functools import partial

from fastapi import FastAPI, Request

from promptweir.core.errors import CheckError
from promptweir.core.settings.serve import ServeSettings
from promptweir.enforcement.decision import Decision
from promptweir.enforcement.request_cache import RequestCache
from promptweir.enforcement.response_scanner import ResponseScanner
from promptweir.formats import OPENAI_CHAT
from promptweir.formats.json_values import Json
from promptweir.formats.litellm import GuardrailPayload
from promptweir.serve.errors import convert_check_error, create_blocked_error
from promptweir.serve.guard_manager import GuardManager
from promptweir.serve.json_body import parse_json_body, read_json_bytes
from promptweir.serve.observability import DecisionRecorder, Stage
from promptweir.serve.proxy.screening import RequestScreener

GUARDRAIL_PATH = "/beta/litellm_basic_guardrail_api"
_NO_ACTION = {"action": "NONE"}


@dataclass(frozen=True, slots=True)
class _GuardrailResult:
    stage: Stage
    decision: Decision
    rewritten_fields: Json = field(default_factory=dict)


class LiteLLMRoutes:
    def __init__(
        self, guard_manager: GuardManager, decision_recorder: DecisionRecorder, request_screener: RequestScreener
    ) -> None:
        self._guard_manager = guard_manager
        self._decision_recorder = decision_recorder
        self._request_screener = request_screener
        self._request_cache = RequestCache()

    @property
    def _settings(self) -> ServeSettings:
        return self._guard_manager.guard.settings.serve

    def mount_routes(self, app: FastAPI) -> None:
        app.post(GUARDRAIL_PATH, tags=["Check"], summary="LiteLLM guardrail")(self.handle_guardrail_request)

    async def handle_guardrail_request(self, request: Request) -> Json:
        """For `guardrail: generic_guardrail_api`. Checks a request or a reply."""
        started_at, data = time.perf_counter(), await read_json_bytes(request)
        executor = self._guard_manager.executors.select_executor(len(data))
        try:
            result = await executor.run_job(partial(self._check_payload, data))
        except CheckError as error:
            if (decision := self._decision_recorder.record_failure(request, error)).is_rejected:
                raise convert_check_error(error, decision.verdict.id) from None
            return _NO_ACTION
        if result is None:
            return _NO_ACTION
        decision = result.decision
        self._decision_recorder.record_decision(
            request, decision, stage=result.stage, started_at=started_at if result.stage == "input" else None
        )
        if decision.is_rejected:
            return {"action": "BLOCKED", "blocked_reason": str(create_blocked_error(decision.verdict.id))}
        return {"action": "GUARDRAIL_INTERVENED", **result.rewritten_fields} if decision.is_redacted else _NO_ACTION

    def _check_payload(self, data: bytes) -> _GuardrailResult | None:
        payload = GuardrailPayload(parse_json_body(data))
        return self._check_reply(payload) if payload.is_reply else self._check_request(payload)

    def _check_request(self, payload: GuardrailPayload) -> _GuardrailResult:
        original = self._request_screener.parse_conversation(OPENAI_CHAT, payload.build_chat_request())
        self._request_cache.add_parts(payload.call_id, original.reply_context_parts)
        filtered = self._request_screener.check_conversation(original)
        fields = payload.build_rewrite(original, filtered.conversation)
        if fields is None:  # LiteLLM would forward the original request, so that is what the verdict must cover
            verdict = self._guard_manager.guard.check(original.parts)
            return _GuardrailResult("input", Decision.from_verdict(verdict, self._settings))
        decision = Decision.from_verdict(filtered.verdict, self._settings, filtered.removed_parts, filtered.redactions)
        return _GuardrailResult("input", decision, fields)

    def _check_reply(self, payload: GuardrailPayload) -> _GuardrailResult | None:
        """Return None for an allowed reply, which is not recorded.

        A URL is not rewritten: LiteLLM discards the rewrite of a stream, and the payload does not identify a stream.
        """
        guard = self._guard_manager.guard
        scanner = ResponseScanner(guard.create_reply_checker(self._request_cache.get_parts(payload.call_id)))
        scanner.check_read_only_texts(*payload.extract_reply_texts())
        if (verdict := scanner.build_verdict()) is None:
            return None
        return _GuardrailResult("output", Decision.from_verdict(verdict, self._settings))
