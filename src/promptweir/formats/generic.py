"""Extract every string from chat messages of any provider, with the role under which it is checked.

The traversal has no schema, so unknown fields and block types are checked too.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from promptweir.core.errors import CheckError, InputTooLargeError
from promptweir.core.messages import (
    MAX_NESTING,
    ROLE_NAMES,
    ROLES,
    GuardInput,
    Location,
    Part,
    PartKind,
    Role,
    parse_role,
    select_untrusted_parts,
)
from promptweir.core.policy import ToolRole
from promptweir.formats.attachments import AttachmentReader
from promptweir.formats.field_names import PROTOCOL_FIELD_NAMES, PROTOCOL_TYPE_NAME
from promptweir.formats.media import get_block_media_type, get_field_media_type, is_inline_data, is_opaque_value
from promptweir.formats.pasted_documents import add_pasted_documents
from promptweir.formats.tool_results import assign_tool_roles

_TOOL_BLOCK_TYPE = re.compile(r".*(result|output|document|file)s?")
TOOL_RESULT_KEYS = frozenset(
    {"functionResponse", "function_response", "codeExecutionResult", "code_execution_result", "toolResult"}
)
_ASSISTANT_ITEM_TYPES = ("function_call", "custom_tool_call", "reasoning")
_NUMBER_TYPES, _LIST_TYPES = (int, float), (list, tuple)
_OBJECT_TYPES = (dict, Mapping)  # dict first: isinstance is slow for an abstract class
_IDENTIFIER = re.compile(r"\w{0,24}", re.ASCII)
_PATH_SUFFIX_BY_KIND: Mapping[PartKind, str] = {"value": "", "key": "(key)", "attachment": "(decoded)"}


def extract_parts(guard_input: GuardInput, role: str = "user") -> Iterator[Part]:
    """`role` applies to a string. A message has its own role, and an unknown one is checked as "user".

    If `role` is "tool", a list is a tool result, and the roles of its items are ignored.
    """
    default_role = parse_role(role)
    if isinstance(guard_input, str):
        yield Part(guard_input, default_role)
        return
    if not isinstance(guard_input, Sequence) or isinstance(guard_input, bytes | bytearray):
        raise CheckError(f"Expected a string or a list of chat messages, not {type(guard_input).__name__}.")
    extractor, is_tool_result = PartExtractor(), default_role == "tool"
    for index, message in enumerate(guard_input):
        if isinstance(message, Part):
            yield message
        elif _is_plain_text_message(message):  # fast path: most of a long chat, which is resent with every turn
            yield Part(message["content"], "tool" if is_tool_result else message["role"], index)
        else:
            message_role, fields = _parse_message(message, index)
            yield from extractor.extract_fields(fields, "tool" if is_tool_result else message_role, index)


def extract_untrusted_parts(
    guard_input: GuardInput,
    role: str,
    trusted_roles: Collection[Role],
    tool_roles: Mapping[str, ToolRole] | None = None,
    document_tags: tuple[str, ...] | None = None,
) -> Iterator[Part]:
    """`trusted_roles` applies only to messages: a caller that passes a string as "system" wants it checked.

    With `document_tags`, the documents that are pasted into messages are added. A list of parts is already complete.
    """
    parts: Iterable[Part] = extract_parts(guard_input, role)
    if isinstance(guard_input, str) or not isinstance(guard_input, Sequence):
        return iter(parts)
    if tool_roles and parse_role(role) != "tool":
        parts = assign_tool_roles(parts, guard_input, tool_roles)
    if document_tags is not None and guard_input and not isinstance(guard_input[0], Part):
        parts = add_pasted_documents(parts, document_tags)
    return select_untrusted_parts(parts, trusted_roles)


@dataclass(slots=True)
class _MessageCursor:
    """The position of a value in a message, and what the enclosing blocks imply about it."""

    role: Role
    message_index: int
    path: str = ""
    location: Location = ()
    field_name: str = ""
    """The nearest enclosing key, as it appears in `path`."""
    media_type: str = ""
    """Empty outside a media block."""

    def enter_field(self, key: Any, key_index: int) -> "_MessageCursor":
        name = key if key in PROTOCOL_FIELD_NAMES else f"#{key_index}"
        return _MessageCursor(
            "tool" if name in TOOL_RESULT_KEYS else self.role,
            self.message_index,
            f"{self.path}.{name}" if self.path else name,
            (*self.location, key),
            name,
            self.media_type or get_field_media_type(name, is_message_field=not self.location),
        )

    def enter_item(self, index: int) -> "_MessageCursor":
        path, location = f"{self.path}[{index}]", (*self.location, index)
        return _MessageCursor(self.role, self.message_index, path, location, self.field_name, self.media_type)

    def create_part(self, text: str | None, kind: PartKind = "value") -> Part:
        role = "tool" if kind == "attachment" else self.role
        return Part(text, role, self.message_index, self.path + _PATH_SUFFIX_BY_KIND[kind], self.location, kind)


class PartExtractor:
    """Traverses the objects of one input, whose attachments share one parsing budget."""

    def __init__(self) -> None:
        self._attachment_reader = AttachmentReader()

    def extract_fields(self, fields: Mapping[Any, Any], role: Role, message_index: int) -> Iterator[Part]:
        return self._visit_object(fields, _MessageCursor(role, message_index))

    def extract_field(self, key: str, key_index: int, value: Any, role: Role, message_index: int) -> Iterator[Part]:
        """Extract one field of an object. `key_index` names the field in paths if `key` is not a protocol name."""
        return self._visit_fields([(key_index, (key, value))], _MessageCursor(role, message_index))

    def _visit_value(self, value: Any, cursor: _MessageCursor) -> Iterable[Part]:
        """Not a generator, because most values are leaves and creating a generator for each one is slow."""
        if len(cursor.location) > MAX_NESTING:
            raise InputTooLargeError(f"Message {cursor.message_index} is nested more than {MAX_NESTING} levels deep.")
        if cursor.media_type and is_inline_data(cursor.field_name, value):
            return self._visit_attachment(value, cursor)
        if isinstance(value, str):
            return [cursor.create_part(None if is_opaque_value(cursor.field_name, value, cursor.media_type) else value)]
        if value is None or isinstance(value, _NUMBER_TYPES):
            return ()
        if isinstance(value := _dump_model(value), _LIST_TYPES):
            return self._visit_list(value, cursor)
        if isinstance(value, _OBJECT_TYPES):
            return self._visit_object(value, cursor)
        if isinstance(value, str):  # the dump of a root model
            return self._visit_value(value, cursor)
        return [cursor.create_part(None)]

    def _visit_attachment(self, content: str | bytes, cursor: _MessageCursor) -> Iterator[Part]:
        attachment = self._attachment_reader.extract_text(content, cursor.media_type)
        if attachment.text:
            yield cursor.create_part(attachment.text, "attachment")
        if not attachment.is_complete:
            yield cursor.create_part(None)

    def _visit_list(self, items: Sequence[Any], cursor: _MessageCursor) -> Iterator[Part]:
        for index, item in enumerate(items):
            yield from self._visit_value(item, cursor.enter_item(index))

    def _visit_object(self, fields: Mapping[Any, Any], cursor: _MessageCursor) -> Iterator[Part]:
        """Updates `cursor`, which belongs to this object alone."""
        if isinstance(block_type := fields.get("type"), str) and _TOOL_BLOCK_TYPE.fullmatch(block_type):
            cursor.role = "tool"
        cursor.media_type = get_block_media_type(fields, cursor.media_type)
        return self._visit_fields(enumerate(fields.items()), cursor)

    def _visit_fields(
        self, indexed_fields: Iterable[tuple[int, tuple[Any, Any]]], parent: _MessageCursor
    ) -> Iterator[Part]:
        for key_index, (key, value) in indexed_fields:
            if key == "type" and isinstance(value, str) and PROTOCOL_TYPE_NAME.fullmatch(value):
                continue
            cursor = parent.enter_field(key, key_index)
            if key not in PROTOCOL_FIELD_NAMES and not _IDENTIFIER.fullmatch(str(key)):
                yield cursor.create_part(str(key), "key")
            yield from self._visit_value(value, cursor)


def _parse_message(message: Any, index: int) -> tuple[Role, dict[Any, Any]]:
    """Return the message's role, and its fields without `role` if that is a known name."""
    if not isinstance(fields := _dump_model(message), _OBJECT_TYPES):
        raise CheckError(
            f"Message {index} is a {type(message).__name__}, not an object with a role and content. "
            "To check several texts, use check_many."
        )
    role_name = str(fields.get("role") or fields.get("type"))
    fallback_role: Role = "user" if "role" in fields else "assistant" if role_name in _ASSISTANT_ITEM_TYPES else "tool"
    other_fields = {key: value for key, value in fields.items() if not (key == "role" and role_name in ROLE_NAMES)}
    return ROLE_NAMES.get(role_name.lower(), fallback_role), other_fields


def _is_plain_text_message(message: Any) -> TypeGuard[dict[str, Any]]:
    return (
        type(message) is dict
        and len(message) == 2
        and message.get("role") in ROLES
        and type(message.get("content")) is str
    )


def _dump_model(value: Any) -> Any:
    return value.model_dump() if hasattr(value, "model_dump") else value
