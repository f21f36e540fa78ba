"""A local model behind the probe, with the interface of a Chat Completions server."""

import asyncio
import copy
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import httpx2
from starlette.requests import Request

from promptweir.core.errors import CheckError, InputTooLargeError, SettingsError
from promptweir.core.verdict import Verdict
from promptweir.formats import OPENAI_CHAT, WireFormat
from promptweir.formats.json_values import Json, serialize_json
from promptweir.formats.openai_chat import build_envelope, build_usage, is_usage_requested
from promptweir.serve.errors import create_invalid_request_error
from promptweir.serve.executors import BoundedExecutor
from promptweir.serve.guard_manager import GuardManager
from promptweir.serve.proxy.screening import ScreenedRequest
from promptweir.serve.proxy.upstream import UpstreamReply

DEFAULT_MAX_TOKENS = 512
_MAX_PENDING_REQUESTS = 16
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "repetition_penalty", "seed", "stop")
_UNSUPPORTED_FIELD_DEFAULTS: dict[str, Any] = {
    "tools": [],
    "functions": [],
    "n": 1,
    "logprobs": False,
    "logit_bias": {},
    "response_format": {"type": "text"},
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
"""Any other value is rejected, because ignoring it would silently give a wrong reply."""

_EmitEvent = Callable[[Any], None]
_GenerateEvents = Callable[[_EmitEvent, threading.Event], None]


class LocalModelUpstream:
    wire_formats: Sequence[WireFormat] = (OPENAI_CHAT,)
    has_probe = True

    def __init__(self, guard_manager: GuardManager, previous: "LocalModelUpstream | None" = None) -> None:
        """The weights of `previous` are shared, so that a reload of the settings does not load them again."""
        from promptweir.probe import GuardedModel

        settings = guard_manager.settings.serve
        assert settings.llm
        self._guard_manager, self._model_name = guard_manager, settings.llm
        if previous:
            self._model: GuardedModel = copy.copy(previous._model)
        else:
            # The proxy checks the reply, as it does for any upstream.
            self._model = GuardedModel.from_pretrained(
                settings.llm, probe=settings.probe, screen=guard_manager.guard, check_replies=False
            )
            self._model.check("What is the capital of France?")
        self._executor = BoundedExecutor("model", 1, min(_MAX_PENDING_REQUESTS, settings.max_queue))

    async def list_models(self) -> Json:
        model = {"id": self._model_name, "object": "model", "created": 0, "owned_by": "local"}
        return {"object": "list", "data": [model]}

    async def send_chat_request(self, request: Request, screened: ScreenedRequest) -> UpstreamReply:
        """Returns as soon as the probe has a verdict."""
        body, options = screened.body, _parse_options(screened.body)
        _validate_request(body)
        stream = GenerationByteStream(body | {"model": self._model_name}, screened.decision.verdict.id)
        generate_events = partial(self._generate_events, body["messages"], options, screened.decision.is_shadow)
        verdict = await stream.start_generation(self._executor, generate_events)
        media_type = OPENAI_CHAT.stream_media_type if OPENAI_CHAT.is_stream_requested(body) else "application/json"
        response = httpx2.Response(
            200, headers={"content-type": media_type}, stream=stream, request=httpx2.Request("POST", OPENAI_CHAT.path)
        )
        return UpstreamReply(response, verdict)

    async def close(self) -> None:
        self._executor.close()

    def _generate_events(
        self, messages: Any, options: Any, generate_if_blocked: bool, emit_event: _EmitEvent, stopped: threading.Event
    ) -> None:
        """Emit the probe's verdict, then each text delta, then the complete reply."""
        self._model.screen = self._guard_manager.guard  # the current guard, whose cache contains these messages
        if generate_if_blocked:
            emit_event(self._model.check_many([messages])[0])
        stream: Any = (self._model.chat if generate_if_blocked else self._model).stream(messages, **options)
        with closing(stream):
            if not generate_if_blocked:
                emit_event(stream.verdict)
            for delta in stream:
                if stopped.is_set():
                    return
                emit_event(delta)
        emit_event(stream.reply)


class GenerationByteStream(httpx2.AsyncByteStream):
    """Passes events from the model's thread to the event loop, and encodes them as a response body."""

    def __init__(self, request: Json, verdict_id: str) -> None:
        self._request, self._verdict_id = request, verdict_id
        self._events: asyncio.Queue[Any] = asyncio.Queue()
        self._stopped = threading.Event()

    async def start_generation(self, executor: BoundedExecutor, generate_events: _GenerateEvents) -> Verdict:
        """Run `generate_events` in `executor`, and return its first event."""
        loop = asyncio.get_running_loop()

        def emit_event(event: Any) -> None:
            loop.call_soon_threadsafe(self._events.put_nowait, event)

        async def run_generation() -> None:
            try:
                await executor.run_job(partial(generate_events, emit_event, self._stopped))
            except Exception as error:
                self._events.put_nowait(error)

        self._task = asyncio.create_task(run_generation())
        try:
            verdict: Verdict = await self._receive_event()
        except BaseException:
            await self.aclose()
            raise
        return verdict

    async def __aiter__(self) -> AsyncIterator[bytes]:
        is_streaming = OPENAI_CHAT.is_stream_requested(self._request)
        envelope = build_envelope(self._request, self._verdict_id, chunk=is_streaming)

        def encode_chunk(delta: Json, finish_reason: str | None = None) -> bytes:
            choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
            return OPENAI_CHAT.encode_stream_event(envelope | {"choices": [choice]})

        if is_streaming:
            yield encode_chunk({"role": "assistant", "content": ""})
        while isinstance(event := await self._receive_event(), str):
            if is_streaming:
                yield encode_chunk({"content": event})
        usage = build_usage(event.prompt_tokens, event.completion_tokens)
        if is_streaming:
            yield encode_chunk({}, event.finish_reason)
            if is_usage_requested(self._request):
                yield OPENAI_CHAT.encode_stream_event(envelope | {"choices": [], "usage": usage})
            yield OPENAI_CHAT.end_of_stream_marker
        else:
            message = {"role": "assistant", "content": event.text}
            choice = {"index": 0, "message": message, "finish_reason": event.finish_reason}
            yield serialize_json(envelope | {"choices": [choice], "usage": usage})

    async def aclose(self) -> None:
        self._stopped.set()
        self._task.cancel()

    async def _receive_event(self) -> Any:
        if isinstance(event := await self._events.get(), Exception):
            raise event
        return event


def _parse_options(request: Json) -> Any:
    from promptweir.probe.generation import parse_generation_options

    token_limits = (request.get("max_completion_tokens"), request.get("max_tokens"), DEFAULT_MAX_TOKENS)
    options: Any = {name: request[name] for name in _SAMPLING_FIELDS if request.get(name) is not None}
    options["max_new_tokens"] = next(limit for limit in token_limits if limit is not None)
    try:
        parse_generation_options(options)
    except SettingsError as error:
        raise create_invalid_request_error(str(error)) from None
    return options


def _validate_request(request: Json) -> None:
    from promptweir.probe.conversation import normalize_messages

    for name, default in _UNSUPPORTED_FIELD_DEFAULTS.items():
        if request.get(name) not in (None, default):
            raise create_invalid_request_error(f"A local model does not support {name}.")
    try:
        normalize_messages(request["messages"])
    except InputTooLargeError:
        raise
    except CheckError as error:
        raise create_invalid_request_error(str(error)) from None
