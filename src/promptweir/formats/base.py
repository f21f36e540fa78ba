"""The interface of a wire format. Its defaults are the OpenAI conventions that most providers follow."""

import codecs
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

from promptweir.core.errors import RequestFormatError
from promptweir.core.messages import Role
from promptweir.formats.displayed_text import DisplayedField
from promptweir.formats.framing import SseDecoder, StreamDecoder, encode_sse_event, is_sse_prefix
from promptweir.formats.json_values import Json, iterate_strings, parse_json_object, serialize_json

DEFINITION_ROLE: Role = "tool_definition"
"""The role of tool definitions and schemas. The "tool" role would score their imperatives as injected instructions."""
DEFINITION_FIELDS = ("tools", "functions", "mcp_servers", "response_format", "text", "output_config", "output_format")

OPTION_ROLE: Role = "assistant"
"""The role of identifiers and generation options, which the application writes."""
OPTION_FIELDS = (
    *("tool_choice", "function_call", "prediction", "stop", "stop_sequences", "include", "client_metadata"),
    *("model", "metadata", "user", "safety_identifier", "prompt_cache_key"),
)


class MalformedEventError(Exception):
    """A stream event does not have the structure that its API specifies."""


@contextmanager
def detect_malformed_event() -> Iterator[None]:
    """Convert the errors that accessing an unexpected JSON structure raises to `MalformedEventError`."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, RecursionError):
        raise MalformedEventError from None


class TextDelta(NamedTuple):
    """Text in a stream event."""

    text: str
    channel: Hashable = None
    """Clients concatenate the deltas of one channel. A delta with no channel is a complete string."""
    choice: Hashable = 0


class StreamTerminator(ABC):
    """Tracks the events sent to a client, so that the stream can be ended validly at any point."""

    is_complete = False
    """Whether the recorded events make a finished response."""

    def __init__(self, request: Json, verdict_id: str) -> None:
        self.request, self.verdict_id = request, verdict_id

    @abstractmethod
    def record_event(self, event: Json) -> None: ...

    @abstractmethod
    def build_refusal_events(self, text: str) -> Iterator[Json]:
        """Yield the remaining events of the stream, or all of them if none has been recorded."""


class WireFormat(ABC):
    name: ClassVar[str]
    path: ClassVar[str]
    """A Starlette path template."""
    azure_prefixes: ClassVar[tuple[str, ...]] = ()
    """Each replaces the "/v1" of `path` in Azure OpenAI's paths."""
    required_query: ClassVar[tuple[str, str] | None] = None
    """The name and value of a query parameter that a request must have."""
    is_chat: ClassVar[bool] = True
    """If False, `serve.open_routes` can exempt the route from the check."""
    identifying_header: ClassVar[str | None] = None
    """A request header that only this format's clients send."""

    turns_field: ClassVar[str] = "messages"
    system_field: ClassVar[str | None] = None
    field_roles: ClassVar[Mapping[str, Role]] = {
        "documents": "tool",
        **dict.fromkeys(DEFINITION_FIELDS, DEFINITION_ROLE),
        **dict.fromkeys(OPTION_FIELDS, OPTION_ROLE),
    }
    """The roles of top-level request fields. Any other field is checked as "user"."""
    stored_fields: ClassVar[tuple[str, ...]] = ()
    """Request fields that refer to text which the provider stores."""
    rejected_fields: ClassVar[frozenset[str]] = frozenset(
        {"chat_template", "prompt_token_ids", "prompt_embeds", "input_ids", "input_embeds"}
    )
    """Request fields that change the prompt after the check."""
    text_type: ClassVar[str] = "text"
    """The `type` of a text block in a request."""
    merges_turns: ClassVar[bool] = False
    """Whether clients join consecutive user turns into one message."""

    expects_reply: ClassVar[bool] = True
    """False for compaction: every turn is history, and the response is neither scanned nor replaced by a refusal."""
    reply_field: ClassVar[str]
    usage_fields: ClassVar[tuple[str, ...]] = ("usage",)
    terminator_class: ClassVar[type[StreamTerminator]]
    stream_media_type: ClassVar[str] = "text/event-stream"
    end_of_stream_marker: ClassVar[bytes] = b""
    keep_alive_bytes: ClassVar[bytes] = b": keep-alive\n\n"

    # Requests

    @property
    def route_paths(self) -> tuple[str, ...]:
        return self.path, *(prefix + self.path.removeprefix("/v1") for prefix in self.azure_prefixes)

    def matches_path(self, path: str) -> bool:
        return path.startswith(self.path)

    def select_client_variant(self, user_agent: str) -> "WireFormat":
        return self

    def build_auth_header(self, api_key: str) -> tuple[str, str]:
        return "authorization", f"Bearer {api_key}"

    def is_stream_requested(self, request: Json) -> bool:
        return bool(request.get("stream"))

    def get_field_role(self, field_name: str) -> Role:
        return "system" if field_name == self.system_field else self.field_roles.get(field_name, "user")

    def extract_turns(self, request: Json) -> list[Json]:
        turns = request.get(self.turns_field)
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise RequestFormatError(f"{self.turns_field} must be a list of objects.")
        return turns

    def replace_turns(self, request: Json, turns: list[Json]) -> Json:
        """Return a copy of `request` for which `extract_turns` returns `turns`."""
        return request | {self.turns_field: turns}

    def append_system_text(self, request: Json, line: str) -> Json:
        """Return a copy of `request` whose system prompt ends with `line`."""
        if self.system_field:
            return request | {self.system_field: _append_text(request.get(self.system_field), line)}
        turns = self.extract_turns(request)
        if not turns or turns[0].get("role") not in ("system", "developer"):
            turns = [{"role": "system"}, *turns]
        system_turn = turns[0] | {"content": _append_text(turns[0].get("content"), line)}
        return self.replace_turns(request, [system_turn, *turns[1:]])

    # Replies and errors

    def extract_reply_texts(self, data: bytes) -> list[str]:
        """Return the strings of a buffered reply, and the concatenations of them that a client would display."""
        reply = parse_json_object(data) or {}
        output = self._get_reply_output(reply) if self.reply_field in reply else data.decode(errors="replace")
        texts = [*iterate_strings(output), _join_text_blocks(output)]
        return [*dict.fromkeys(texts if reply else texts + self._join_buffered_stream(data))]

    def _get_reply_output(self, reply: Json) -> Any:
        return reply[self.reply_field]

    def _join_buffered_stream(self, data: bytes) -> list[str]:
        """Concatenate each channel of a body that has one event on each line, as SSE or NDJSON."""
        channels: dict[Hashable, list[str]] = defaultdict(list)
        with detect_malformed_event():
            for line in data.removeprefix(codecs.BOM_UTF8).splitlines():
                if event := parse_json_object(line.removeprefix(b"data:")):
                    for text, channel, choice in self.extract_text_deltas(event):
                        channels[text if channel is None else (choice, channel)].append(text)
        return ["".join(texts) for texts in channels.values()]

    @abstractmethod
    def select_displayed_fields(self, reply: Json) -> Iterator[DisplayedField]:
        """`reply` is a complete reply or a stream event. Tool calls and signed text are not displayed fields."""

    def build_refusal(self, request: Json, verdict_id: str, text: str, replaced_reply: Json | None = None) -> Json:
        """Return a complete reply that says `text`. It keeps the token usage of `replaced_reply`, which was billed."""
        usage = {name: value for name in self.usage_fields if (value := (replaced_reply or {}).get(name))}
        return self._build_refusal_body(request, verdict_id, text) | usage

    @abstractmethod
    def _build_refusal_body(self, request: Json, verdict_id: str, text: str) -> Json: ...

    def build_error(self, status: int, code: str, message: str, verdict_id: str | None) -> Json:
        fields: Json = {"message": message, "type": get_default_error_type(status), "param": None, "code": code}
        if code == "content_filter":  # Azure's convention, which gateways recognize
            inner_error = {"code": "ResponsibleAIPolicyViolation", "content_filter_result": {}}
            fields |= {"param": "prompt", "status": status, "innererror": inner_error}
        return {"error": fields | ({"id": verdict_id} if verdict_id else {})}

    # Streams

    def is_stream_prefix(self, data: bytes) -> bool:
        return is_sse_prefix(data)

    def create_stream_decoder(self) -> StreamDecoder:
        return SseDecoder()

    def frame_event(self, data: str, name: str | None = None) -> bytes:
        return encode_sse_event(data, name)

    @abstractmethod
    def extract_text_deltas(self, event: Json) -> Iterator[TextDelta]: ...

    def is_terminal_event(self, data: str, event: Json | None) -> bool:
        """Whether `data`, parsed as `event`, is an error or the `end_of_stream_marker`."""
        if event is None:
            return self.frame_event(data) == self.end_of_stream_marker
        return bool(event.get("error")) or event.get("type") == "error"

    def encode_stream_event(self, event: Json) -> bytes:
        return self.frame_event(serialize_json(event).decode(), event.get("type"))

    def encode_error_event(self, error_body: Json) -> bytes:
        return self.encode_stream_event(error_body)

    def encode_refusal_stream(self, terminator: StreamTerminator, text: str) -> bytes:
        return (
            b"".join(map(self.encode_stream_event, terminator.build_refusal_events(text))) + self.end_of_stream_marker
        )


class PromptFormat(WireFormat):
    """An API that takes a `prompt` instead of messages. The prompt, or a list of them, is one user turn."""

    turns_field = "prompt"

    def extract_turns(self, request: Json) -> list[Json]:
        if (prompt := request.get(self.turns_field)) is None:
            return []
        if not all(isinstance(item, str) for item in (prompt if isinstance(prompt, list) else [prompt])):
            raise RequestFormatError("prompt must be a string or a list of strings. Token ids cannot be checked.")
        return [{"role": "user", "content": prompt}]

    def replace_turns(self, request: Json, turns: list[Json]) -> Json:
        return request | {self.turns_field: turns[0]["content"] if turns else None}


def get_default_error_type(status: int) -> str:
    return "api_error" if status >= 500 else "invalid_request_error"


def _append_text(content: Any, line: str) -> Any:
    """`content` is a string, a list of blocks, or None."""
    if isinstance(content, list):
        return [*content, {"type": "text", "text": line}]
    return f"{content}\n\n{line}" if content else line


def _join_text_blocks(blocks: Any) -> str:
    if isinstance(blocks, dict):
        return text if isinstance(text := blocks.get("text"), str) else _join_text_blocks([*blocks.values()])
    return "".join(map(_join_text_blocks, blocks)) if isinstance(blocks, list) else ""
