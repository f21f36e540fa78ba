"""Replace or remove parts by location, keeping the request valid for its API."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from promptweir.core.messages import Part
from promptweir.formats.json_values import Json
from promptweir.formats.pasted_documents import PastedDocument
from promptweir.formats.tool_definitions import DECLARATION_KEYS, TOOL_LIST_FIELDS, TOOL_OPTION_FIELDS

Replacements = Mapping[Part, str | None]
"""The new text of each part. None removes the block that holds the part."""

_SIGNATURE_KEYS = frozenset({"signature", "encrypted_content"})


@dataclass(frozen=True, slots=True)
class _RemovedBlock:
    text: str | None = None
    """The text of the block that replaces the removed one."""


_REMOVED = _RemovedBlock()


def replace_parts(
    messages: Sequence[Json], replacements: Replacements, *, placeholder: str, text_type: str = "text"
) -> dict[int, Json]:
    """Return the retained messages by their index in `messages`. An unchanged message is the same object.

    A part that cannot be edited (media, an attachment, or text in a signed block) is removed with its block, or with
    its message if it is in no block. An attachment's block becomes a block of type `text_type`, unless the new text is
    `placeholder`. A key is deleted with its value. A content list that becomes empty gets a block with `placeholder`.
    """
    editor, retained_messages = _MessageEditor(placeholder, text_type), dict(enumerate(messages))
    removed_call_ids = set()
    for index, edit_tree in _build_edit_trees(replacements).items():
        retained_messages[index] = editor.edit_block(messages[index], edit_tree, "")
        if isinstance(retained_messages[index], _RemovedBlock):
            del retained_messages[index]
            removed_call_ids.add(_get_call_id(messages[index]))
    removed_call_ids.discard(None)
    # A tool call is invalid without its output, and an output without its call.
    return {
        index: message for index, message in retained_messages.items() if _get_call_id(message) not in removed_call_ids
    }


def replace_top_level_parts(body: Json, replacements: Replacements, *, placeholder: str) -> Json:
    """Like `replace_parts`, for parts outside the messages. A field that is removed or left empty is deleted."""
    editor, edited_body = _MessageEditor(placeholder, "text"), dict(body)
    for edit_tree in _build_edit_trees(replacements).values():
        for key, node in edit_tree.children.items():
            edited_body[key] = _REMOVED if node.deletes_key else editor.edit_value(body[key], node, key)
            if isinstance(edited_body[key], _RemovedBlock) or edited_body[key] == []:
                del edited_body[key]
    if any(map(body.get, TOOL_LIST_FIELDS)) and not any(map(edited_body.get, TOOL_LIST_FIELDS)):
        return {key: value for key, value in edited_body.items() if key not in TOOL_OPTION_FIELDS}
    return edited_body


@dataclass(slots=True)
class _EditNode:
    """A node of a trie of part locations."""

    children: dict[Any, "_EditNode"] = field(default_factory=lambda: defaultdict(_EditNode))
    new_text: str | None = None
    new_text_by_span: dict[tuple[int, int], str] = field(default_factory=dict)
    """The replacements of pasted documents. `new_text` overrides them."""
    removed_block: _RemovedBlock | None = None
    deletes_key: bool = False


def _build_edit_trees(replacements: Replacements) -> dict[int, _EditNode]:
    trees_by_message: dict[int, _EditNode] = defaultdict(_EditNode)
    for part, new_text in replacements.items():
        node = trees_by_message[part.message]
        for key in part.location:
            node = node.children[key]
        if new_text is None or part.text is None:
            node.removed_block = _REMOVED
        elif part.kind == "attachment":
            node.removed_block = node.removed_block or _RemovedBlock(new_text)
        elif isinstance(part, PastedDocument):
            node.new_text_by_span[part.span] = new_text
        elif part.kind == "key":
            node.deletes_key = True
        else:
            node.new_text = new_text
    return trees_by_message


@dataclass(frozen=True, slots=True)
class _MessageEditor:
    """Its methods return an edited copy, or a `_RemovedBlock`, which propagates to the innermost enclosing list."""

    placeholder: str
    text_type: str

    def edit_block(self, block: Any, node: _EditNode, key: str) -> Any:
        is_signed = isinstance(block, Mapping) and not _SIGNATURE_KEYS.isdisjoint(block)
        return _REMOVED if is_signed else self.edit_value(block, node, key)

    def edit_value(self, value: Any, node: _EditNode, key: str) -> Any:
        if node.removed_block:
            return node.removed_block
        if node.new_text is not None:
            return "{}" if key == "arguments" and not _is_valid_json(node.new_text) else node.new_text
        if node.new_text_by_span:
            return _replace_spans(value, node.new_text_by_span)
        if isinstance(value, list | tuple):
            return self._edit_list(value, node, key)
        edited_fields = dict(value)
        for child_key, child in node.children.items():
            if child.deletes_key:
                del edited_fields[child_key]
                continue
            edited_fields[child_key] = edited_value = self.edit_value(edited_fields[child_key], child, child_key)
            if isinstance(edited_value, _RemovedBlock):
                return edited_value
            if edited_value == [] and (child_key in DECLARATION_KEYS or value.get("type") == "namespace"):
                return _REMOVED  # an empty group of tools is invalid
        return edited_fields

    def _edit_list(self, items: Sequence[Any], node: _EditNode, key: str) -> list[Any]:
        edited_items = list(items)
        for index, child in node.children.items():
            edited_items[index] = item = self.edit_block(items[index], child, "")
            if isinstance(item, _RemovedBlock) and item.text not in (None, self.placeholder):
                edited_items[index] = self._build_text_block(item.text, key) or item
        if retained_items := [item for item in edited_items if not isinstance(item, _RemovedBlock)]:
            return retained_items
        return [block] if (block := self._build_text_block(self.placeholder, key)) else []

    def _build_text_block(self, text: str | None, list_key: str) -> Json | None:
        """Return None if the list at `list_key` does not hold content blocks."""
        if list_key == "parts":  # Gemini's blocks have no type
            return {"text": text}
        return {"type": self.text_type, "text": text} if list_key in ("content", "output") else None


def _replace_spans(text: str, new_text_by_span: Mapping[tuple[int, int], str]) -> str:
    substrings, offset = [], 0
    for (start, end), new_text in sorted(new_text_by_span.items()):
        substrings += [text[offset:start], new_text]
        offset = end
    return "".join(substrings) + text[offset:]


def _get_call_id(message: Json) -> str | None:
    return call_id if isinstance(call_id := message.get("call_id"), str) else None


def _is_valid_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
