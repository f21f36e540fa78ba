"""Roles, and `Part`: the unit of text that a check scores."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

from promptweir.core.errors import CheckError

Role = Literal["user", "tool", "assistant", "system", "tool_definition"]
ROLES: tuple[Role, ...] = get_args(Role)
GuardInput = str | Sequence[Any]
"""A text, or chat messages in the format of OpenAI, Anthropic, Gemini, Ollama or LangChain."""
Location = tuple[Hashable, ...]
"""The object keys and list indexes that lead from a message to a value."""
PartKind = Literal["value", "key", "attachment", "document"]

MAX_NESTING = 64
ROLE_NAMES: Mapping[str, Role] = {
    **{role: role for role in ROLES},
    "human": "user",
    "function": "tool",
    "document": "tool",
    "ai": "assistant",
    "model": "assistant",
    "developer": "system",
    "humanmessagechunk": "user",
    "aimessagechunk": "assistant",
    "systemmessagechunk": "system",
    "toolmessagechunk": "tool",
}


class Part:
    """One string of a message.

    Attributes:
        text: None if the content cannot be read, as for an image.
        role: The role under which `text` is checked.
        message: The index of the message.
        path: `location` in a form that is safe to log, such as `content[1].text`.
        location: The actual keys and indexes. A key can be user data, so never log it.
        kind: Whether `text` is the value at `location`, its key, text extracted from the file that it encodes, or a
            document that is pasted into the value.
        is_tool_result: Whether `role` is "tool", or is the role that `tool_roles` assigns to the results of a tool.
    """

    __slots__ = ("is_tool_result", "kind", "location", "message", "path", "role", "text")

    def __init__(
        self,
        text: str | None,
        role: Role,
        message: int = 0,
        path: str = "content",
        location: Location = ("content",),
        kind: PartKind = "value",
    ) -> None:
        self.text, self.role, self.message = text, role, message
        self.path, self.location, self.kind = path, location, kind
        self.is_tool_result = role == "tool"

    def copy_with_overrides(self, *, role: Role | None = None, message: int | None = None) -> Part:
        message = self.message if message is None else message
        part = Part(self.text, role or self.role, message, self.path, self.location, self.kind)
        if role is None:
            part.is_tool_result = self.is_tool_result
        return part

    def __repr__(self) -> str:  # omits `text` and `location`
        return f"Part(role={self.role!r}, message={self.message}, path={self.path!r})"


def parse_role(name: object) -> Role:
    if not isinstance(name, str) or (role := ROLE_NAMES.get(name.strip().lower())) is None:
        raise CheckError(f"Unknown role. Use one of: {', '.join(ROLES)}.")
    return role


def select_untrusted_parts(parts: Iterable[Part], trusted_roles: Collection[Role]) -> Iterator[Part]:
    return (part for part in parts if part.role not in trusted_roles)


def validate_batch(inputs: Iterable[GuardInput]) -> list[GuardInput]:
    """Reject a string, a mapping or a table: iterating over them yields characters, keys or column names."""
    if isinstance(inputs, str):
        raise CheckError("This takes a list of texts or conversations, not one text. For one, use check.")
    if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):
        raise CheckError(f"A {type(inputs).__name__} is ambiguous here. Give a list of the texts, or one column.")
    return list(inputs)
