"""Gemini's generateContent. Its JSON parser accepts each field name in camelCase and in snake_case."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from promptweir.core.errors import RequestFormatError
from promptweir.core.messages import Role
from promptweir.formats.base import DEFINITION_ROLE, OPTION_ROLE, StreamTerminator, TextDelta, WireFormat
from promptweir.formats.displayed_text import ANSWER_CHANNEL, DisplayedField, select_text_field
from promptweir.formats.json_values import Json, iterate_strings

API_VERSIONS = ("v1beta", "v1alpha", "v1")
_PATH_PREFIX = re.compile(
    r"/v1(alpha|beta)/|/v1/models/[^/]+:((generate|streamGenerate|embed|batchEmbed)Contents?|countTokens)\Z"
)
_SYSTEM_FIELDS = ("systemInstruction", "system_instruction")
_OPTION_FIELDS = ("model", "labels", "toolConfig", "tool_config", "safetySettings", "safety_settings")
_STATUS_NAMES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    504: "DEADLINE_EXCEEDED",
}


def _build_refusal_candidate(text: str, index: int = 0) -> Json:
    return {"index": index, "content": {"role": "model", "parts": [{"text": text}]}, "finishReason": "SAFETY"}


def _coerce_repeated_field(value: Any) -> Any:
    """Gemini reads a single object as a list of one."""
    return [value] if isinstance(value, dict) else value


class GeminiStreamTerminator(StreamTerminator):
    def __init__(self, request: Json, verdict_id: str) -> None:
        super().__init__(request, verdict_id)
        self._is_finished_by_index: dict[int, bool] = {}

    def record_event(self, event: Json) -> None:
        for candidate in event.get("candidates") or ():
            index = candidate.get("index", 0)
            self._is_finished_by_index[index] = self._is_finished_by_index.get(index) or "finishReason" in candidate
        is_prompt_blocked = "blockReason" in (event.get("promptFeedback") or ())
        self.is_complete |= is_prompt_blocked or all(self._is_finished_by_index.values() or [False])

    def build_refusal_events(self, text: str) -> Iterator[Json]:
        indexes = [index for index, is_finished in self._is_finished_by_index.items() if not is_finished] or [0]
        text = f"\n\n{text}" if self._is_finished_by_index else text
        candidates = [_build_refusal_candidate(text, index) for index in indexes]
        yield {"candidates": candidates, "responseId": self.verdict_id}


class GeminiContent(WireFormat):
    name = "Gemini generateContent"
    path = "/v1beta/models/{model:segment}:generateContent"
    identifying_header = "x-goog-api-key"
    turns_field = "contents"
    field_roles: ClassVar[Mapping[str, Role]] = {
        **dict.fromkeys(_SYSTEM_FIELDS, "system"),
        **dict.fromkeys(("tools", "generationConfig", "generation_config"), DEFINITION_ROLE),
        **dict.fromkeys(_OPTION_FIELDS, OPTION_ROLE),
    }
    stored_fields = ("cachedContent", "cached_content")
    merges_turns = True
    reply_field = "candidates"
    usage_fields = ("usageMetadata",)
    terminator_class = GeminiStreamTerminator
    keep_alive_bytes = b""  # the Python SDK parses an SSE comment as JSON

    @property
    def route_paths(self) -> tuple[str, ...]:
        return tuple(self.path.replace("v1beta", version) for version in API_VERSIONS)

    def matches_path(self, path: str) -> bool:
        return bool(_PATH_PREFIX.match(path))

    def build_auth_header(self, api_key: str) -> tuple[str, str]:
        return "x-goog-api-key", api_key

    def is_stream_requested(self, request: Json) -> bool:
        return False

    def extract_turns(self, request: Json) -> list[Json]:
        """A turn without a role is a user turn."""
        turns = super().extract_turns({self.turns_field: _coerce_repeated_field(request.get(self.turns_field))})
        if any(isinstance(turn.get("parts"), dict) for turn in turns):
            turns = [turn | {"parts": _coerce_repeated_field(turn.get("parts"))} for turn in turns]
        return [turn if turn.get("role") else turn | {"role": "user"} for turn in turns]

    def append_system_text(self, request: Json, line: str) -> Json:
        field_name = next(filter(request.get, _SYSTEM_FIELDS), _SYSTEM_FIELDS[0])
        instruction = request.get(field_name) or {}
        parts = _coerce_repeated_field(instruction.get("parts") or []) if isinstance(instruction, dict) else None
        if not isinstance(parts, list):
            raise RequestFormatError(f"{field_name} must be an object with a list of parts.")
        return request | {field_name: instruction | {"parts": [*parts, {"text": line}]}}

    def _build_refusal_body(self, request: Json, verdict_id: str, text: str) -> Json:
        return {"candidates": [_build_refusal_candidate(text)], "responseId": verdict_id}

    def build_error(self, status: int, code: str, message: str, verdict_id: str | None) -> Json:
        status_name = _STATUS_NAMES.get(status, "UNAVAILABLE" if status >= 500 else "INVALID_ARGUMENT")
        details = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": code.upper(), "domain": "promptweir"}
        return {"error": {"code": status, "message": message, "status": status_name, "details": [details]}}

    def select_displayed_fields(self, reply: Json) -> Iterator[DisplayedField]:
        for candidate in reply.get("candidates") or ():
            index, is_last = candidate.get("index", 0), "finishReason" in candidate
            for part in (candidate.get("content") or {}).get("parts") or ():
                channel = "thought" if part.get("thought") else ANSWER_CHANNEL
                yield from select_text_field(part, "text", channel, index, is_last=is_last)

    def extract_text_deltas(self, event: Json) -> Iterator[TextDelta]:
        for candidate in event.get("candidates") or ():
            for part in (candidate.get("content") or {}).get("parts") or ():
                if isinstance(text := part.get("text"), str):
                    yield TextDelta(text, "thought" if part.get("thought") else "text", candidate.get("index", 0))
                else:
                    yield from map(TextDelta, iterate_strings(part))


class GeminiContentStream(GeminiContent):
    name = "Gemini streamGenerateContent"
    path = "/v1beta/models/{model:segment}:streamGenerateContent"
    required_query = ("alt", "sse")  # otherwise the stream is one JSON array

    def is_stream_requested(self, request: Json) -> bool:
        return True
