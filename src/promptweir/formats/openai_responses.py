"""OpenAI Responses."""

import time
from collections.abc import Iterator
from typing import ClassVar

from promptweir.formats.base import StreamTerminator, TextDelta, WireFormat
from promptweir.formats.displayed_text import ANSWER_CHANNEL, DisplayedField, select_text_field
from promptweir.formats.json_values import Json, iterate_strings

_CHANNEL_BY_TEXT_TYPE = {
    "output_text": ANSWER_CHANNEL,
    "reasoning_text": "reasoning",
    "reasoning_summary_text": "summary",
    "summary_text": "summary",
}
"""By the `type` of a content part, or the middle word of an event type such as `response.output_text.delta`."""


def _build_empty_response(request: Json, verdict_id: str) -> Json:
    return {
        "id": f"resp_{verdict_id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": request.get("model", ""),
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": 0,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": 0,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": 0,
        },
    }


def build_message_item(verdict_id: str, text: str) -> Json:
    return {
        "id": f"msg_{verdict_id}",
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": text, "annotations": []}],
    }


class ResponsesStreamTerminator(StreamTerminator):
    refusal_status: ClassVar[Json] = {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}

    def __init__(self, request: Json, verdict_id: str) -> None:
        super().__init__(request, verdict_id)
        self._response: Json | None = None
        self._items_by_index: dict[int, Json] = {}
        self._sequence_number = -1

    def record_event(self, event: Json) -> None:
        self._sequence_number = event.get("sequence_number", self._sequence_number + 1)
        match event.get("type"):
            case "response.created":
                self._response = event.get("response")
            case "response.output_item.added" if event.get("item"):
                self._items_by_index[event.get("output_index", 0)] = event["item"] | {"status": "incomplete"}
            case "response.output_item.done" if event.get("item"):
                self._items_by_index[event.get("output_index", 0)] = event["item"]
            case "response.completed" | "response.incomplete" | "response.failed":
                self.is_complete = True

    def build_refusal_events(self, text: str) -> Iterator[Json]:
        events = enumerate(self._build_unnumbered_events(text), self._sequence_number + 1)
        for sequence_number, (event_type, fields) in events:
            yield {"type": f"response.{event_type}", "sequence_number": sequence_number, **fields}

    def _select_retained_items(self) -> list[Json]:
        return [*self._items_by_index.values()]

    def _build_unnumbered_events(self, text: str) -> Iterator[tuple[str, Json]]:
        response = self._response or _build_empty_response(self.request, self.verdict_id)
        if self._response is None:
            yield "created", {"response": response}
        item = build_message_item(self.verdict_id, text)
        part = item["content"][0]
        item_address = {"output_index": max(self._items_by_index, default=-1) + 1}
        part_address = item_address | {"item_id": item["id"], "content_index": 0}
        yield "output_item.added", item_address | {"item": item | {"status": "in_progress", "content": []}}
        yield "content_part.added", part_address | {"part": part | {"text": ""}}
        yield "output_text.delta", part_address | {"delta": text, "logprobs": []}
        yield "output_text.done", part_address | {"text": text, "logprobs": []}
        yield "content_part.done", part_address | {"part": part}
        yield "output_item.done", item_address | {"item": item}
        # The SDK's get_final_response raises unless the last event is "completed", regardless of the status.
        output = [*self._select_retained_items(), item]
        yield "completed", {"response": response | self.refusal_status | {"output": output}}


class ResponsesFormat(WireFormat):
    name = "OpenAI Responses"
    path = "/v1/responses"
    azure_prefixes = ("/openai/v1", "/openai")
    turns_field = "input"
    system_field = "instructions"
    stored_fields = ("previous_response_id", "conversation", "prompt")
    text_type = "input_text"
    reply_field = "output"
    terminator_class: ClassVar[type[ResponsesStreamTerminator]] = ResponsesStreamTerminator

    def select_client_variant(self, user_agent: str) -> WireFormat:
        return AgentsResponses() if self.expects_reply and user_agent.startswith("Agents/") else self

    def extract_turns(self, request: Json) -> list[Json]:
        if isinstance(input_value := request.get("input"), str):
            return [{"role": "user", "content": input_value}]
        return [] if input_value is None else super().extract_turns(request)

    def _build_refusal_body(self, request: Json, verdict_id: str, text: str) -> Json:
        output = [build_message_item(verdict_id, text)]
        return _build_empty_response(request, verdict_id) | self.terminator_class.refusal_status | {"output": output}

    def select_displayed_fields(self, reply: Json) -> Iterator[DisplayedField]:
        text_type, _, action = reply.get("type", "").removeprefix("response.").partition(".")
        if action == "delta":
            if text_type in _CHANNEL_BY_TEXT_TYPE:
                yield from select_text_field(reply, "delta", _CHANNEL_BY_TEXT_TYPE[text_type])
            return
        items = [*(reply.get("response", reply).get("output") or ()), reply.get("item")]
        part_lists = (item.get(key) or () for item in items if isinstance(item, dict) for key in ("summary", "content"))
        parts = [reply.get("part"), *(part for part_list in part_lists for part in part_list)]
        typed_parts = [(reply, text_type), *((part, part.get("type", "")) for part in parts if isinstance(part, dict))]
        for part, part_type in typed_parts:
            if channel := _CHANNEL_BY_TEXT_TYPE.get(part_type):
                yield from (field._replace(is_snapshot=True) for field in select_text_field(part, "text", channel))

    def extract_text_deltas(self, event: Json) -> Iterator[TextDelta]:
        if isinstance(delta := event.get("delta"), str):
            is_output_text = event.get("type") == "response.output_text.delta"  # clients concatenate it across items
            yield TextDelta(delta, "text" if is_output_text else (event.get("type"), event.get("output_index")))
        else:  # a response object's fields other than `output` echo the request
            output = event["response"].get("output") if "response" in event else event
            yield from map(TextDelta, iterate_strings(output))

    def encode_error_event(self, error_body: Json) -> bytes:
        return self.encode_stream_event(error_body["error"] | error_body | {"type": "error"})


class ResponsesCompaction(ResponsesFormat):
    name = "OpenAI Responses compaction"
    path = "/v1/responses/compact"
    is_chat = False
    expects_reply = False


class AgentsStreamTerminator(ResponsesStreamTerminator):
    refusal_status: ClassVar[Json] = ResponsesStreamTerminator.refusal_status | {"status": "completed"}

    def _select_retained_items(self) -> list[Json]:
        """The SDK would run every tool call of a completed response, including one that was cut off."""
        return [item for item in self._items_by_index.values() if item.get("type") == "message"]


class AgentsResponses(ResponsesFormat):
    """The variant for the Agents SDK, which raises on an incomplete response. Its refusals are "completed"."""

    terminator_class = AgentsStreamTerminator
