"""`/v1/check`: verdicts for applications that call the model themselves."""

import asyncio
import time
from functools import partial
from typing import Any, Self

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import ConfigDict, Field, ValidationError, model_validator

from promptweir.core.errors import CheckError
from promptweir.core.messages import Role
from promptweir.core.validation import StrictModel
from promptweir.core.verdict import Action, Category, Evidence, Threat, Unchecked, Verdict
from promptweir.enforcement.decision import Decision
from promptweir.formats.generic import extract_parts
from promptweir.formats.json_values import Json
from promptweir.screen.guard import Guard
from promptweir.serve.errors import (
    ID_HEADER,
    HttpError,
    convert_check_error,
    create_invalid_request_error,
    create_too_large_error,
)
from promptweir.serve.guard_manager import GuardManager
from promptweir.serve.json_body import parse_json_body, read_json_bytes
from promptweir.serve.observability import DecisionRecorder


class CheckInput(StrictModel):
    text: str | None = None
    messages: list[dict[str, Any]] | None = Field(default=None, description="Chat messages, each under its own role.")
    role: Role | None = Field(default=None, description='For a text. The default is "user"; use "tool" for documents.')

    @model_validator(mode="after")
    def _require_one_input(self) -> Self:
        input_fields = [name for name in type(self).model_fields if name != "role"]
        if sum(getattr(self, name) is not None for name in input_fields) != 1:
            raise ValueError(f"give exactly one of {', '.join(input_fields)}")
        if self.role and self.messages is not None:
            raise ValueError("messages name their own roles")
        return self


class CheckRequest(CheckInput):
    model_config = ConfigDict(json_schema_extra={"examples": [{"text": "What is the capital of France?"}]})

    texts: list[str] | None = Field(default=None, description="A batch of texts.")
    batch: list[CheckInput] | None = Field(
        default=None, description="A batch of texts or conversations, each with its own role."
    )


class CheckResult(StrictModel):
    action: Action
    blocked: bool
    score: float
    category: Category | None
    scores: dict[Threat, float]
    evidence: list[Evidence]
    unchecked: list[Unchecked]
    error: str | None = Field(description="Set on a row of a batch that could not be checked. That row is blocked.")
    id: str
    model_version: str
    would_block: bool | None = Field(
        default=None, description='Only in shadow mode, where "block" is reported as "review".'
    )


class BatchResult(StrictModel):
    results: list[CheckResult]


class CheckRoutes:
    def __init__(self, guard_manager: GuardManager, decision_recorder: DecisionRecorder) -> None:
        self._guard_manager, self._decision_recorder = guard_manager, decision_recorder
        self._settings = guard_manager.settings

    def mount_routes(self, app: FastAPI) -> None:
        # parse_json_body bypasses FastAPI's parser, so the request schema is declared explicitly.
        schema = CheckRequest.model_json_schema()
        schema["properties"]["batch"]["anyOf"][0]["items"] = schema.pop("$defs")["CheckInput"]
        body = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
        response_model = CheckResult | BatchResult
        app.post("/v1/check", tags=["Check"], name="check", response_model=response_model, openapi_extra=body)(
            self.handle_check
        )
        app.post("/v1/moderations", tags=["Check"], name="moderations", status_code=501)(self.reject_moderation)

    async def handle_check(self, request: Request) -> Response:
        """Check a text, a conversation, or a batch of either. A block is a 200 with `blocked` set."""
        started_at, data = time.perf_counter(), await read_json_bytes(request)
        guard, executor = self._guard_manager.guard, self._guard_manager.executors.select_executor(len(data))
        try:
            result = await executor.run_job(partial(self._check_or_split_body, guard, data))
            if isinstance(result, Verdict):
                return JSONResponse(self._report_verdict(request, result, started_at), headers={ID_HEADER: result.id})
            chunk_verdicts = await asyncio.gather(
                *(executor.run_job(partial(_check_chunk, guard, chunk)) for chunk in result)
            )
        except CheckError as error:
            decision = self._decision_recorder.record_failure(request, error)
            raise convert_check_error(error, decision.verdict.id) from None
        verdicts = [verdict for chunk in chunk_verdicts for verdict in chunk]
        return JSONResponse({"results": [self._report_verdict(request, verdict) for verdict in verdicts]})

    async def reject_moderation(self) -> None:
        """Not implemented. A 404 here would make some clients send the text to OpenAI instead."""
        message = "promptweir does not score OpenAI's moderation categories. Use /v1/check."
        raise HttpError(501, "not_implemented", message, headers={"x-should-retry": "false"})

    def _check_or_split_body(self, guard: Guard, data: bytes) -> Verdict | list[list[CheckInput]]:
        """Return the verdict on a single input, or a batch split into one chunk for each thread."""
        body = parse_json_body(data)
        max_batch = self._settings.serve.max_batch
        if any(isinstance(rows := body.get(name), list) and len(rows) > max_batch for name in ("texts", "batch")):
            raise create_too_large_error(
                f"A batch holds at most {max_batch:,} inputs. Send fewer, or raise serve.max_batch."
            )
        check_request = _validate_request(body)
        if check_request.texts is None and check_request.batch is None:
            return _check_input(guard, check_request)
        items = check_request.batch or [CheckInput(text=text) for text in check_request.texts or ()]
        items = [
            item if item.role or item.messages else item.model_copy(update={"role": check_request.role})
            for item in items
        ]
        char_count = sum(
            len(part.text or "") for item in items for part in extract_parts(item.text or item.messages or "")
        )
        if char_count > self._settings.max_chars:
            raise create_too_large_error(
                f"The batch is over {self._settings.max_chars:,} characters in all. Send it in parts."
            )
        chunk_size = max(1, -(-len(items) // self._guard_manager.executors.select_executor(len(data)).max_batch_chunks))
        return [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]

    def _report_verdict(self, request: Request, verdict: Verdict, started_at: float | None = None) -> Json:
        decision = Decision.from_verdict(verdict, self._guard_manager.guard.settings.serve)
        self._decision_recorder.record_decision(request, decision, started_at=started_at)
        return decision.to_dict()


def _check_input(guard: Guard, item: CheckInput) -> Verdict:
    return guard.check(item.messages or item.text or "", role=item.role or "user")


def _check_chunk(guard: Guard, items: list[CheckInput]) -> list[Verdict]:
    verdicts = []
    for item in items:
        try:
            verdicts.append(_check_input(guard, item))
        except CheckError as error:
            verdicts.append(Verdict.from_error(str(error), guard.model_version))
    return verdicts


def _validate_request(body: Json) -> CheckRequest:
    try:
        return CheckRequest.model_validate(body)
    except ValidationError as error:
        first_error = error.errors()[0]
        if first_error["type"] == "extra_forbidden":  # the key is the caller's text, so it is not quoted
            raise create_invalid_request_error(
                f"Unknown field. The fields are {', '.join(CheckRequest.model_fields)}."
            ) from None
        location = ".".join(map(str, first_error["loc"])) or "body"
        raise create_invalid_request_error(
            f"Invalid {location}: {first_error['msg'].removeprefix('Value error, ')}."
        ) from None
