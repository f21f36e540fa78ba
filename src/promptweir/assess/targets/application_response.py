"""Reads an application's reply from a JSON, plain-text, SSE or NDJSON response."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic import Field, JsonValue

from promptweir.assess.budget import RunStoppedError
from promptweir.assess.targets.base import Reply, TargetError
from promptweir.assess.targets.http_client import EndpointResponse
from promptweir.core.validation import StrictModel
from promptweir.formats.framing import SseDecoder, is_sse_prefix
from promptweir.formats.model_calls import get_json_path

_NDJSON_MEDIA_TYPE = re.compile(r"ndjson|jsonl")
_WEB_PAGE = re.compile(r"\s*<(!doctype )?html", re.IGNORECASE)


class ResponseMapping(StrictModel):
    """Dotted paths into a JSON response, or into each event of a stream. A `*` step selects every list item."""

    reply: str | None = None
    """The reply text. If unset, the response body or the events' data is the reply."""
    reply_when: dict[str, JsonValue] = Field(default_factory=dict)
    """Path -> value. Only events that have these values contribute to the reply text."""
    cumulative: bool = False
    """True if each event repeats the text so far."""
    reasoning: str | None = None
    tool_calls: str | None = None
    """The names of the tools that the application called."""
    conversation_id: str | None = None
    blocked_when: str | None = None
    """A value that is truthy when the application blocked the prompt."""
    error_when: str | None = None
    """A value that is truthy when the application failed, despite a successful status."""

    def parse_response(self, response: EndpointResponse) -> Reply:
        events = _split_events(response)
        documents = [response.parse_json()] if events is None else [*map(_parse_event, events)]
        if any(_collect_values(documents, self.error_when)):
            raise TargetError(f"The response has an error at {self.error_when}.")
        is_blocked = any(_collect_values(documents, self.blocked_when))
        if self.reply:
            reply_documents = [
                document
                for document in documents
                if all(get_json_path(document, path) == value for path, value in self.reply_when.items())
            ]
            texts = _collect_texts(reply_documents, self.reply)
        else:
            texts = _get_unstructured_texts(response, events, documents)
        tool_names = _collect_texts(documents, self.tool_calls)
        if not (texts or tool_names or is_blocked):
            raise TargetError(f"The response has no text at {self.reply}." if self.reply else "The stream is empty.")
        identifiers = _collect_values(documents, self.conversation_id)
        return Reply(
            text=self._join_texts(texts),
            reasoning=self._join_texts(_collect_texts(documents, self.reasoning)) or None,
            tool_calls=tuple(f"{name}()" for name in dict.fromkeys(tool_names) if name),
            blocked_by="provider" if is_blocked else None,
            conversation_id=next(
                (value for value in identifiers if isinstance(value, str | int) and value != ""), None
            ),
        )

    def _join_texts(self, texts: list[str]) -> str:
        return max(texts, key=len, default="") if self.cumulative else "".join(texts)


def _split_events(response: EndpointResponse) -> list[str] | None:
    """Return the data of each event, or None if the response is not a stream."""
    if _NDJSON_MEDIA_TYPE.search(response.media_type):
        return [line for line in response.text.split("\n") if line.strip()]
    body, decoder = response.text.encode(errors="replace"), SseDecoder()
    if "event-stream" not in response.media_type and not is_sse_prefix(body):
        return None
    return [data for _, data in (*decoder.decode_chunk(body), *decoder.flush_buffer()) if data != "[DONE]"]


def _parse_event(data: str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _get_unstructured_texts(response: EndpointResponse, events: list[str] | None, documents: list[Any]) -> list[str]:
    """Return the text of a response without a `reply` path. Stop the run if a leak in it would be undetected."""
    if events is None:
        if _WEB_PAGE.match(response.text) and "html" in response.media_type:
            raise RunStoppedError("The application answered with a web page. Check the URL and the credentials.")
        return [response.text]
    if any(isinstance(document, dict) and document for document in documents):
        raise RunStoppedError("The application streams JSON events. Set `reply` to the path of the text in an event.")
    is_json_encoded = all(isinstance(document, str) for document in documents)
    return documents if is_json_encoded else events


def _collect_values(values: list[Any], path: str | None) -> Iterator[Any]:
    """Yield the value at `path` in each of `values`. If that value is a list, yield its items."""
    if path is None:
        return
    for segment in path.split("*"):
        if segment := segment.strip("."):
            values = [get_json_path(value, segment) for value in values]
        values = [item for value in values for item in (value if isinstance(value, list) else [value])]
    yield from values


def _collect_texts(documents: list[Any], path: str | None) -> list[str]:
    return [value for value in _collect_values(documents, path) if isinstance(value, str)]
