"""Reply checks for the OpenAI Agents SDK.

They wrap the model, because an output guardrail receives neither the request nor a response that calls a tool, and
cannot rewrite a response.
"""

import asyncio
import copy
import json
import os
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from typing import Any, get_args

from agents import Model, ModelResponse, ModelSettings, TResponseInputItem
from agents.models.multi_provider import MultiProvider
from openai.types.responses import ResponseOutputMessage, ResponseStreamEvent

from promptweir.core.settings.serve import DEFAULT_REFUSAL
from promptweir.enforcement.reply_objects import filter_reply_fields
from promptweir.enforcement.response_scanner import ResponseScanner
from promptweir.enforcement.stream_filter import IncompleteStreamError, StreamFilter
from promptweir.formats.openai_responses import AgentsResponses, build_message_item
from promptweir.screen.guard import Guard

_WIRE_FORMAT = AgentsResponses()
_EVENT_CLASSES = {
    event_type: event_class
    for event_class in get_args(get_args(ResponseStreamEvent)[0])
    for event_type in get_args(event_class.model_fields["type"].annotation)
}


class ReplyCheckedModel(Model):
    """For `Agent(model=...)`. Checks each response of `model`, streamed or not, before the SDK acts on it.

    Blocked URLs are removed. A stopped response, with its tool calls, is replaced by `refusal`.
    """

    def __init__(self, model: Model | str, guard: Guard | None = None, *, refusal: str = DEFAULT_REFUSAL) -> None:
        self._model = MultiProvider().get_model(model) if isinstance(model, str) else model
        self._guard, self._refusal = guard or Guard(), refusal

    async def get_response(
        self, system_instructions: str | None, input: str | list[TResponseInputItem], *args: Any, **kwargs: Any
    ) -> ModelResponse:
        response = await self._model.get_response(system_instructions, input, *args, **kwargs)
        return await asyncio.to_thread(self._filter_response, _build_messages(system_instructions, input), response)

    async def stream_response(
        self, system_instructions: str | None, input: str | list[TResponseInputItem], *args: Any, **kwargs: Any
    ) -> AsyncIterator[Any]:
        checker = await asyncio.to_thread(self._guard.create_reply_checker, _build_messages(system_instructions, input))
        scanner, decoder = ResponseScanner(checker), _WIRE_FORMAT.create_stream_decoder()
        terminator = _WIRE_FORMAT.terminator_class({}, os.urandom(12).hex())
        stream_filter = StreamFilter(_WIRE_FORMAT, terminator, scanner, self._handle_result)
        events = self._model.stream_response(system_instructions, input, *args, **kwargs)
        held_events: deque[Any] = deque()

        async def encode_events() -> AsyncIterator[bytes]:
            async for event in events:
                held_events.append(event)
                yield _WIRE_FORMAT.frame_event(event.model_dump_json(exclude_unset=True, by_alias=True, warnings=False))

        async with AsyncExitStack() as exit_stack:
            if hasattr(events, "aclose"):
                exit_stack.push_async_callback(events.aclose)
            exit_stack.enter_context(suppress(IncompleteStreamError))  # the SDK reports a missing final response
            async for chunk in stream_filter.filter_chunks(encode_events()):
                for _, data in decoder.decode_chunk(chunk):
                    if scanner.stop_verdict is not None:
                        fields = json.loads(data)
                        yield _EVENT_CLASSES[fields["type"]].model_construct(**fields)
                    else:
                        event = held_events.popleft()
                        yield _replace_fields(event, json.loads(data)) if scanner.has_edits else event

    def get_default_model_settings(self) -> ModelSettings | None:
        return self._model.get_default_model_settings()

    def get_retry_advice(self, request: Any) -> Any:
        return self._model.get_retry_advice(request)

    async def close(self) -> None:
        await self._model.close()

    def _filter_response(self, messages: list[Any], response: ModelResponse) -> ModelResponse:
        items = [item.model_dump(exclude_unset=True, by_alias=True, warnings=False) for item in response.output]
        fields = [*_WIRE_FORMAT.select_displayed_fields({"output": items})]
        original_texts, response = [field.text for field in fields], copy.copy(response)
        if (verdict := filter_reply_fields(self._guard, messages, items, fields)) is not None:
            response.output = [ResponseOutputMessage.model_validate(build_message_item(verdict.id, self._refusal))]
        elif original_texts != [field.text for field in fields]:
            response.output = [*map(_replace_fields, response.output, items)]
        return response

    def _handle_result(self, scanner: ResponseScanner) -> str | None:
        if (verdict := scanner.build_verdict()) is not None:
            self._guard.notify_listener(verdict)
        return None if scanner.stop_verdict is None else self._refusal


def _build_messages(system_instructions: str | None, model_input: str | list[TResponseInputItem]) -> list[Any]:
    items = [{"role": "user", "content": model_input}] if isinstance(model_input, str) else model_input
    return [{"role": "system", "content": system_instructions or ""}, *items]


def _replace_fields(original: Any, fields: dict[str, Any]) -> Any:
    """Return a copy of the pydantic object `original`, so that the SDK's own attributes on it are retained."""
    return original.model_copy(update=dict(type(original).model_construct(**fields)))
