"""Ollama's own API: /api/chat and /api/generate. Both stream NDJSON unless `stream` is false."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, ClassVar

from promptweir.core.messages import Role
from promptweir.formats.base import DEFINITION_ROLE, OPTION_ROLE, PromptFormat, StreamTerminator, TextDelta, WireFormat
from promptweir.formats.displayed_text import ANSWER_CHANNEL, DisplayedField, select_text_field
from promptweir.formats.framing import NdjsonDecoder, is_ndjson_prefix
from promptweir.formats.json_values import Json, iterate_strings


class OllamaChatTerminator(StreamTerminator):
    _is_started = False

    def record_event(self, event: Json) -> None:
        self._is_started = True
        self.is_complete |= event.get("done") is True

    def build_refusal_events(self, text: str) -> Iterator[Json]:
        # Some clients ignore the text of the last line, which Ollama leaves empty.
        yield self.build_reply(f"\n\n{text}" if self._is_started else text, is_done=False)
        yield self.build_reply("", is_done=True)

    def build_reply(self, text: str, *, is_done: bool) -> Json:
        envelope = {"model": self.request.get("model", ""), "created_at": datetime.now(UTC).isoformat()}
        status = {"done": True, "done_reason": "content_filter"} if is_done else {"done": False}
        return envelope | self._build_text_fields(text) | status

    def _build_text_fields(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}


class OllamaGenerateTerminator(OllamaChatTerminator):
    def _build_text_fields(self, text: str) -> Json:
        return {"response": text}


class OllamaChat(WireFormat):
    name = "Ollama chat"
    path = "/api/chat"
    field_roles: ClassVar[Mapping[str, Role]] = {
        **dict.fromkeys(("tools", "format"), DEFINITION_ROLE),
        **dict.fromkeys(("model", "options", "keep_alive", "think"), OPTION_ROLE),
    }
    rejected_fields = frozenset({"template", "raw", "context"})
    reply_field = "message"
    usage_fields = ("prompt_eval_count", "eval_count")
    terminator_class: ClassVar[type[OllamaChatTerminator]] = OllamaChatTerminator
    stream_media_type = "application/x-ndjson"
    keep_alive_bytes = b""

    def matches_path(self, path: str) -> bool:
        return path.startswith("/api/")

    def is_stream_requested(self, request: Json) -> bool:
        return request.get("stream") is not False

    def extract_turns(self, request: Json) -> list[Json]:
        """A request without messages loads or unloads the model."""
        return [] if request.get(self.turns_field) is None else super().extract_turns(request)

    def _get_reply_output(self, reply: Json) -> Any:
        return reply.get("message") or {name: reply.get(name) for name in ("response", "thinking", "tool_calls")}

    def _build_refusal_body(self, request: Json, verdict_id: str, text: str) -> Json:
        return self.terminator_class(request, verdict_id).build_reply(text, is_done=True)

    def build_error(self, status: int, code: str, message: str, verdict_id: str | None) -> Json:
        return {"error": message, "code": code}

    def is_stream_prefix(self, data: bytes) -> bool:
        return is_ndjson_prefix(data)

    def create_stream_decoder(self) -> NdjsonDecoder:
        return NdjsonDecoder()

    def frame_event(self, data: str, name: str | None = None) -> bytes:
        return f"{data}\n".encode()

    def select_displayed_fields(self, reply: Json) -> Iterator[DisplayedField]:
        for key, channel in (("thinking", "thinking"), ("content", ANSWER_CHANNEL), ("response", ANSWER_CHANNEL)):
            yield from select_text_field(reply.get("message") or reply, key, channel, is_last=bool(reply.get("done")))

    def extract_text_deltas(self, event: Json) -> Iterator[TextDelta]:
        for field_name, value in self._get_reply_output(event).items():
            if not isinstance(value, str):
                yield from map(TextDelta, iterate_strings(value))
            elif field_name != "role":
                yield TextDelta(value, field_name)


class OllamaGenerate(PromptFormat, OllamaChat):
    name = "Ollama generate"
    path = "/api/generate"
    system_field = "system"
    reply_field = "response"
    terminator_class = OllamaGenerateTerminator
