"""Anthropic Messages."""

from collections.abc import Iterator

from promptweir.formats.base import StreamTerminator, TextDelta, WireFormat, get_default_error_type
from promptweir.formats.displayed_text import DisplayedField, select_text_field
from promptweir.formats.json_values import Json, iterate_strings

_ERROR_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def _build_empty_message(request: Json, verdict_id: str) -> Json:
    return {
        "id": f"msg_{verdict_id}",
        "type": "message",
        "role": "assistant",
        "model": request.get("model", ""),
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": 0, "output_tokens": 0},
    }


class AnthropicStreamTerminator(StreamTerminator):
    _is_message_started = False
    _is_block_open = False
    _block_count = 0

    def record_event(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                self._is_message_started = True
            case "content_block_start":
                self._block_count += 1
                self._is_block_open = True
            case "content_block_stop":
                self._is_block_open = False
            case "message_stop":
                self.is_complete = True

    def build_refusal_events(self, text: str) -> Iterator[Json]:
        index = self._block_count
        if not self._is_message_started:
            yield {"type": "message_start", "message": _build_empty_message(self.request, self.verdict_id)}
        if self._is_block_open:
            yield {"type": "content_block_stop", "index": index - 1}
        yield {"type": "content_block_start", "index": index, "content_block": {"type": "text", "text": ""}}
        text_delta = {"type": "text_delta", "text": f"\n\n{text}" if index else text}
        yield {"type": "content_block_delta", "index": index, "delta": text_delta}
        yield {"type": "content_block_stop", "index": index}
        stop_delta = {"stop_reason": "refusal", "stop_sequence": None}
        yield {"type": "message_delta", "delta": stop_delta, "usage": {"output_tokens": 0}}
        yield {"type": "message_stop"}


class AnthropicMessages(WireFormat):
    name = "Anthropic Messages"
    path = "/v1/messages"
    identifying_header = "anthropic-version"
    system_field = "system"
    stored_fields = ("container",)
    merges_turns = True
    reply_field = "content"
    terminator_class = AnthropicStreamTerminator

    def build_auth_header(self, api_key: str) -> tuple[str, str]:
        return "x-api-key", api_key

    def _build_refusal_body(self, request: Json, verdict_id: str, text: str) -> Json:
        content = [{"type": "text", "text": text}]
        return _build_empty_message(request, verdict_id) | {"content": content, "stop_reason": "refusal"}

    def build_error(self, status: int, code: str, message: str, verdict_id: str | None) -> Json:
        error_type = _ERROR_TYPE_BY_STATUS.get(status) or get_default_error_type(status)
        error = {"type": error_type, "message": message, "code": code}
        return {"type": "error", "error": error, "request_id": verdict_id}

    def select_displayed_fields(self, reply: Json) -> Iterator[DisplayedField]:
        blocks = reply.get("message", reply).get("content") or ()
        for block in (*blocks, reply.get("content_block"), reply.get("delta")):
            yield from select_text_field(block, "text")

    def extract_text_deltas(self, event: Json) -> Iterator[TextDelta]:
        if event.get("type") != "content_block_delta":
            yield from map(TextDelta, iterate_strings(event))
            return
        for field, value in event["delta"].items():
            if field == "type":
                continue
            if isinstance(value, str):  # the channel spans blocks, because clients concatenate them
                yield TextDelta(value, field)
            else:
                yield from map(TextDelta, iterate_strings(value))
