"""The request body of LiteLLM's generic guardrail API, and the rewrites that LiteLLM accepts in the response."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import repeat
from typing import Any

from promptweir.core.errors import RequestFormatError
from promptweir.core.messages import Part
from promptweir.formats.conversation import Conversation
from promptweir.formats.json_values import Json, iterate_strings

_TEXTS_PATH = re.compile(r"content(\[\d+\]\.text)?")
"""The paths of the message parts that LiteLLM also lists in `texts`."""
_REWRITABLE_FIELDS = {"messages": "structured_messages", "tools": "tools"}
"""Maps a request field to the response field that replaces it."""
_MIN_REWRITE_VERSION = (1, 116)
"""The oldest LiteLLM known to apply `_REWRITABLE_FIELDS`. A version that ignored it would forward blocked text."""


class GuardrailPayload:
    """Raises `RequestFormatError` if a field of `body` has the wrong type."""

    def __init__(self, body: Json) -> None:
        self._body = body
        self._texts: list[str] = self._get_list_field("texts", str)
        self._tool_calls: list[Json] = self._get_list_field("tool_calls", dict)
        if body.get("input_type") not in ("request", "response"):
            raise RequestFormatError('input_type must be "request" or "response".')
        self.is_reply: bool = body["input_type"] == "response"
        self.call_id = call_id if isinstance(call_id := body.get("litellm_call_id"), str) else None
        """The same in the payloads of a request and of its reply."""

    def extract_reply_texts(self) -> tuple[list[str], list[str]]:
        """Return the displayed texts and the strings of the tool calls. `texts` are choices or adjacent blocks."""
        return [*dict.fromkeys([*self._texts, "".join(self._texts)])], [*iterate_strings(self._tool_calls)]

    def build_chat_request(self) -> Json:
        """Return a Chat Completions request. `texts` has no roles, so one that no message contains is user text."""
        messages = self._get_list_field("structured_messages", dict)
        message_strings = set(iterate_strings(messages))
        blocks: list[Json] = [{"type": "text", "text": text} for text in self._texts if text not in message_strings]
        image_urls = (url for url in self._get_list_field("images", str) if url not in message_strings)
        blocks += [{"type": "image_url", "image_url": url} for url in image_urls]
        other_calls = [call for call in self._tool_calls if not message_strings.issuperset(iterate_strings(call))]
        request = {"messages": messages, "tools": self._body.get("tools"), "function_call": other_calls}
        return request | ({"content": blocks} if messages else {"messages": [{"role": "user", "content": blocks}]})

    def build_rewrite(self, original: Conversation, filtered: Conversation) -> Json | None:
        """Return the response fields that turn `original` into `filtered`, or None if LiteLLM cannot apply them."""
        if filtered is original:
            return {}
        texts = set(self._texts)
        filtered_texts = {(part.message, part.location): part.text for part in _select_text_parts(filtered)}
        new_texts = {
            part: new_text
            for part in _select_text_parts(original)
            if part.text in texts
            and (new_text := filtered_texts.get((part.message, part.location))) not in (None, part.text)
        }
        fields: Json = {"texts": self._replace_texts(original, new_texts)} if new_texts else {}
        changed_names = _find_changed_fields(original.replace_parts(new_texts, placeholder=""), filtered)
        if "messages" in changed_names:  # LiteLLM then ignores `texts`
            fields, changed_names = {}, _find_changed_fields(original, filtered)
        version = tuple(map(int, re.findall(r"[0-9]{1,9}", str(self._body.get("litellm_version")))[:2]))
        for name in changed_names:
            # LiteLLM ignores an empty list, so the last tool of a request cannot be dropped.
            if version < _MIN_REWRITE_VERSION or name not in _REWRITABLE_FIELDS or not filtered.body.get(name):
                return None
            fields[_REWRITABLE_FIELDS[name]] = filtered.body[name]
        return fields

    def _replace_texts(self, original: Conversation, new_texts: Mapping[Part, str | None]) -> list[str | None]:
        """Replace the changed occurrences of each text, or all of them if those cannot be identified in `texts`."""
        parts_by_text: dict[str | None, list[Part]] = defaultdict(list)
        for part in _select_text_parts(original):
            parts_by_text[part.text].append(part)
        indexes_by_text: dict[str | None, list[int]] = defaultdict(list)
        for index, text in enumerate(self._texts):
            indexes_by_text[text].append(index)
        texts: list[str | None] = [*self._texts]
        for old_text, changed_part in {part.text: part for part in new_texts}.items():
            indexes, parts = indexes_by_text[old_text], parts_by_text[old_text]
            for index, part in zip(
                indexes, parts if len(parts) == len(indexes) else repeat(changed_part), strict=False
            ):
                texts[index] = new_texts.get(part, old_text)
        return texts

    def _get_list_field(self, name: str, item_type: type) -> list[Any]:
        values = self._body.get(name) or []
        if not isinstance(values, list) or not all(isinstance(value, item_type) for value in values):
            raise RequestFormatError(f"{name} must be a list of {'strings' if item_type is str else 'objects'}.")
        return values


def _select_text_parts(conversation: Conversation) -> list[Part]:
    return [part for part in conversation.parts if _TEXTS_PATH.fullmatch(part.path)]


def _find_changed_fields(first: Conversation, second: Conversation) -> list[str]:
    return [name for name, value in first.body.items() if (value or None) != (second.body.get(name) or None)]
