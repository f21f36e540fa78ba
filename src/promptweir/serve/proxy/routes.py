"""The chat routes. Each request is parsed, checked, decided on and forwarded, and its reply is scanned."""

import asyncio
import time
from collections import Counter
from dataclasses import replace
from functools import partial

import httpx2
from fastapi import FastAPI, Request, Response
from starlette.convertors import StringConvertor, register_url_convertor

from promptweir.core.errors import CheckError
from promptweir.core.messages import Part
from promptweir.core.settings.serve import ServeSettings
from promptweir.core.verdict import Verdict
from promptweir.enforcement.decision import Decision
from promptweir.enforcement.response_scanner import ResponseScanner
from promptweir.formats import WireFormat
from promptweir.serve.errors import ID_HEADER, convert_check_error, create_blocked_error, create_invalid_request_error
from promptweir.serve.guard_manager import GuardManager
from promptweir.serve.json_body import read_json_bytes
from promptweir.serve.observability import DecisionRecorder, Stage
from promptweir.serve.proxy.http_upstream import HttpUpstream
from promptweir.serve.proxy.local_upstream import LocalModelUpstream
from promptweir.serve.proxy.passthrough import MODEL_SEGMENT, PassthroughRoutes
from promptweir.serve.proxy.responses import ReplyForwarder, build_refusal_response
from promptweir.serve.proxy.screening import RequestScreener, ScreenedRequest
from promptweir.serve.proxy.upstream import Upstream

_JSON_OBJECT_SCHEMA = {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}}


class ModelSegmentConvertor(StringConvertor):
    regex = MODEL_SEGMENT


register_url_convertor("segment", ModelSegmentConvertor())


class ProxyRoutes:
    def __init__(
        self,
        guard_manager: GuardManager,
        decision_recorder: DecisionRecorder,
        request_screener: RequestScreener,
        upstream: Upstream,
    ) -> None:
        self._guard_manager = guard_manager
        self._decision_recorder = decision_recorder
        self._request_screener = request_screener
        self._upstream = upstream

    @property
    def _settings(self) -> ServeSettings:
        return self._guard_manager.guard.settings.serve

    def mount_routes(self, app: FastAPI) -> None:
        for wire_format in self._upstream.wire_formats:
            for path in wire_format.route_paths:
                if wire_format.is_chat or f"POST {path}" not in self._settings.open_routes:
                    self._mount_chat_route(app, path, wire_format)
        if isinstance(self._upstream, LocalModelUpstream):
            app.get("/v1/models", tags=["Chat"], summary="The local model")(self._upstream.list_models)
        elif isinstance(self._upstream, HttpUpstream):
            PassthroughRoutes(self._upstream, self._settings.open_routes, self._decision_recorder).mount_routes(app)

    def _mount_chat_route(self, app: FastAPI, path: str, wire_format: WireFormat) -> None:
        @app.post(path, tags=["Chat"], summary=wire_format.name, openapi_extra=_JSON_OBJECT_SCHEMA)
        async def handle_chat_request(request: Request) -> Response:
            """Check the request and forward it to the model. A block is a 400 with the code `content_filter`."""
            if (query := wire_format.required_query) and query not in request.query_params.multi_items():
                raise create_invalid_request_error(f"This route requires the query parameter {'='.join(query)}.")
            client_format = wire_format.select_client_variant(request.headers.get("user-agent", ""))
            screened = await self._screen_request(request, client_format)
            if screened.decision.is_rejected:
                return self._reject_request(screened)
            if (upstream_response := await self._forward_request(request, screened)) is None:
                return self._reject_request(screened)
            return await self._forward_reply(request, screened, upstream_response)

    async def _screen_request(self, request: Request, wire_format: WireFormat) -> ScreenedRequest:
        started_at, data = time.perf_counter(), await read_json_bytes(request)
        executor = self._guard_manager.executors.select_executor(len(data))
        try:
            screened = await executor.run_job(partial(self._request_screener.screen_request, wire_format, data))
        except CheckError as error:
            verdict = Verdict.from_error(str(error), self._guard_manager.guard.model_version)
            if (decision := Decision.from_verdict(verdict, self._settings)).is_rejected:
                self._decision_recorder.record_decision(request, decision)
                raise convert_check_error(error, verdict.id) from None
            screened = await asyncio.to_thread(
                self._request_screener.prepare_unchecked_request, wire_format, data, decision
            )
        is_final = screened.decision.is_rejected or not self._upstream.has_probe
        self._decision_recorder.record_decision(request, screened.decision, started_at=started_at, is_final=is_final)
        return screened

    def _reject_request(self, screened: ScreenedRequest) -> Response:
        if self._settings.on_block == "error" or not screened.original.wire_format.expects_reply:
            raise create_blocked_error(screened.decision.verdict.id)
        return build_refusal_response(screened, self._settings.refusal)

    async def _forward_request(self, request: Request, screened: ScreenedRequest) -> httpx2.Response | None:
        """Return the upstream's response, or None if its probe rejects the request."""
        try:
            upstream_response, probe_verdict = await self._upstream.send_chat_request(request, screened)
        except CheckError as error:
            decision = self._decision_recorder.record_failure(request, error, stage="probe")
            raise convert_check_error(error, decision.verdict.id) from None
        if probe_verdict is None:
            self._decision_recorder.metrics.upstream_responses.labels(upstream_response.status_code).inc()
        elif self._decide_stage_action(request, screened, "probe", probe_verdict).is_rejected:
            await upstream_response.aclose()
            self._request_screener.record_blocked_turn(screened.original)
            return None
        return upstream_response

    async def _forward_reply(
        self, request: Request, screened: ScreenedRequest, upstream_response: httpx2.Response
    ) -> Response:
        decision = screened.decision

        def handle_result(scanner: ResponseScanner) -> str | None:
            if (verdict := scanner.build_verdict()) is None:
                return None
            removed_parts = verdict.parts if scanner.has_edits else ()
            is_rejected = self._decide_stage_action(request, screened, "output", verdict, removed_parts).is_rejected
            return self._settings.refusal if is_rejected else None

        forwarder = ReplyForwarder(screened, handle_result, self._decision_recorder.record_http_error)
        response = await forwarder.build_response(upstream_response)
        response.headers[ID_HEADER] = decision.verdict.id
        if decision.verdict.unchecked:
            response.headers["x-promptweir-unchecked"] = str(len(decision.verdict.unchecked))
        if decision.is_redacted:
            response.headers["x-promptweir-removed"] = str(len(decision.removed_parts))
            for action, count in Counter(redaction.action for redaction in decision.redactions).items():
                response.headers[f"x-promptweir-{action}"] = str(count)
        return response

    def _decide_stage_action(
        self,
        request: Request,
        screened: ScreenedRequest,
        stage: Stage,
        verdict: Verdict,
        removed_parts: tuple[Part, ...] = (),
    ) -> Decision:
        """Decide on the verdict of a stage after the input check, and record it under the request's verdict id."""
        decision = Decision.from_verdict(
            replace(verdict, id=screened.decision.verdict.id), self._settings, removed_parts
        )
        self._decision_recorder.record_decision(request, decision, stage=stage)
        return decision
