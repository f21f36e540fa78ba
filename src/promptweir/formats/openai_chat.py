"""OpenAI Chat Completions."""

import time
from collections.abc import Hashable, Iterator
from typing import Any

from promptweir.formats.base import StreamTerminator, TextDelta, WireFormat
from promptweir.formats.displayed_text import ANSWER_CHANNEL, DisplayedField, select_text_field
from promptweir.formats.json_values import Json

_MAX_CHOICES = 128


def build_envelope(request: Json, verdict_id: str, *, chunk: bool = False) -> Json:
    return {
        "id": f"chatcmpl-{verdict_id}",
        "object": "chat.completion.chunk" if chunk else "chat.completion",
        "created": int(time.time()),
        "model": request.get("model", ""),
    }


def build_usage(prompt_tokens: int = 0, completion_tokens: int = 0) -> Json:
    total_tokens = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total_tokens}


def is_usage_requested(request: Json) -> bool:
    return isinstance(options := request.get("stream_options"), dict) and bool(options.get("include_usage"))


def _get_choice_indexes(request: Json) -> range:
    choice_count = request.get("n")
    return range(choice_count if isinstance(choice_count, int) and 0 < choice_count <= _MAX_CHOICES else 1)


class ChatStreamTerminator(StreamTerminator):
    def __init__(self, request: Json, verdict_id: str) -> None:
        super().__init__(request, verdict_id)
        self._envelope = build_envelope(request, verdict_id, chunk=True)
        self._choice_indexes = _get_choice_indexes(request)
        self._is_finished_by_index: dict[int, bool] = {}

    def record_event(self, event: Json) -> None:
        self._envelope = {key: event.get(key) or value for key, value in self._envelope.items()}
        for choice in event.get("choices") or ():
            self._is_finished_by_index[choice.get("index", 0)] = bool(choice.get("finish_reason"))
        # Some servers send no [DONE] after the last finish_reason.
        self.is_complete |= all(map(self._is_finished_by_index.get, self._choice_indexes))

    def build_refusal_events(self, text: str) -> Iterator[Json]:
        for index in self._choice_indexes:
            if not self._is_finished_by_index.get(index):
                is_started = index in self._is_finished_by_index
                delta = {"content": f"\n\n{text}"} if is_started else {"role": "assistant", "content": text}
                yield self._envelope | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
                yield self._envelope | {"choices": [{"index": index, "delta": {}, "finish_reason": "content_filter"}]}
        if is_usage_requested(self.request):
            yield self._envelope | {"choices": [], "usage": build_usage()}


class ChatCompletions(WireFormat):
    name = "OpenAI Chat Completions"
    path = "/v1/chat/completions"
    azure_prefixes = ("/openai/v1", "/openai/deployments/{deployment:segment}")
    reply_field = "choices"
    terminator_class = ChatStreamTerminator
    end_of_stream_marker = b"data: [DONE]\n\n"

    def _build_refusal_body(self, request: Json, verdict_id: str, text: str) -> Json:
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "content_filter"}
        choices = [{"index": index} | choice for index in _get_choice_indexes(request)]
        return build_envelope(request, verdict_id) | {"choices": choices, "usage": build_usage()}

    def select_displayed_fields(self, reply: Json) -> Iterator[DisplayedField]:
        for choice in reply.get("choices") or ():
            message = choice.get("delta") or choice.get("message") or {}
            index, is_last = choice.get("index", 0), bool(choice.get("finish_reason"))
            for key in ("reasoning_content", "reasoning", "refusal"):
                yield from select_text_field(message, key, key, index, is_last=is_last)
            blocks = content if isinstance(content := message.get("content"), list) else ()
            for container, key in [(choice, "text"), (message, "content"), *((block, "text") for block in blocks)]:
                yield from select_text_field(container, key, ANSWER_CHANNEL, index, is_last=is_last)

    def extract_text_deltas(self, event: Json) -> Iterator[TextDelta]:
        for choice in event.get("choices") or ():
            for channel, text in _iterate_channels(choice.get("delta") or choice.get("message"), ()):
                yield TextDelta(text, channel, choice.get("index", 0))


def _iterate_channels(value: Any, path: tuple[Hashable, ...]) -> Iterator[tuple[Hashable, str]]:
    """Yield each string of a delta with its path as the channel. Servers add fields such as `reasoning_content`."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _iterate_channels(item, (*path, value.get("index"), key))
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_channels(item, path)
