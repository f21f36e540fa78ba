"""A chat request, as its parts and the role under which each is checked."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property

from promptweir.core.errors import RequestFormatError
from promptweir.core.messages import ROLE_NAMES, Location, Part, Role, select_untrusted_parts
from promptweir.core.policy import ToolRole
from promptweir.formats.base import DEFINITION_FIELDS, DEFINITION_ROLE, OPTION_FIELDS, WireFormat
from promptweir.formats.generic import TOOL_RESULT_KEYS, PartExtractor, extract_parts
from promptweir.formats.json_values import Json
from promptweir.formats.pasted_documents import add_pasted_documents
from promptweir.formats.replacement import Replacements, replace_parts, replace_top_level_parts
from promptweir.formats.tool_definitions import find_forced_tool_names, get_definition_location, get_tool_name
from promptweir.formats.tool_results import assign_tool_roles

TOP_LEVEL_INDEX = -1
"""The `Part.message` of a string outside the messages, such as a tool's description."""

_CASE_SENSITIVE_KEYS = frozenset(
    {*DEFINITION_FIELDS, *OPTION_FIELDS, "messages", "input", "instructions", "system", "role", "content", "type"}
    | {"output", "prompt", "stream", "images", "contents", "parts"}
)
_CONTENT_PATH = re.compile(r"(.*\.)?(content|text|output|data|system|instructions|parts)(\[\d+\])?")


class Conversation:
    """Raises `RequestFormatError` if `body` is malformed, or if another server could parse it differently."""

    def __init__(
        self,
        wire_format: WireFormat,
        body: Json,
        trusted_roles: Collection[Role] = (),
        trusted_fields: Collection[str] = (),
        tool_roles: Mapping[str, ToolRole] | None = None,
        document_tags: tuple[str, ...] = (),
    ) -> None:
        self.wire_format, self.body, self.turns = wire_format, body, wire_format.extract_turns(body)
        self._trusted_roles, self._trusted_fields = trusted_roles, trusted_fields
        self._tool_roles, self._document_tags = tool_roles or {}, document_tags
        self._validate_keys()

    def replace_turns(self, turns: list[Json]) -> "Conversation":
        """Return a copy with `turns` as its messages."""
        return self._replace_body(self.wire_format.replace_turns(self.body, turns))

    def replace_parts(self, replacements: Replacements, *, placeholder: str) -> "Conversation":
        """Return a copy with `replacements` applied by the rules of `replacement.replace_parts`."""
        top_level = {part: text for part, text in replacements.items() if part.message == TOP_LEVEL_INDEX}
        body = replace_top_level_parts(self.body, top_level, placeholder=placeholder)
        if in_turns := {part: text for part, text in replacements.items() if part not in top_level}:
            turns = replace_parts(self.turns, in_turns, placeholder=placeholder, text_type=self.wire_format.text_type)
            body = self.wire_format.replace_turns(body, [*turns.values()])
        return self._replace_body(body)

    def _replace_body(self, body: Json) -> "Conversation":
        return Conversation(
            self.wire_format, body, self._trusted_roles, self._trusted_fields, self._tool_roles, self._document_tags
        )

    @cached_property
    def parts(self) -> list[Part]:
        """The untrusted parts."""
        # Trusting "assistant" or "user" does not trust the top-level fields that are checked under that role.
        top_level_roles = [role for role in self._trusted_roles if role in ("system", DEFINITION_ROLE)]
        top_level_parts = (part for part in self._top_level_parts if part.location[0] not in self._trusted_fields)
        return [
            *select_untrusted_parts(add_pasted_documents(top_level_parts, self._document_tags), top_level_roles),
            *select_untrusted_parts(add_pasted_documents(self._turn_parts, self._document_tags), self._trusted_roles),
            *self._extract_item_references(),
        ]

    @cached_property
    def content_parts(self) -> list[Part]:
        """The untrusted parts that are message content, as opposed to names, ids and options."""
        return [part for part in self.parts if _is_content(part)]

    @cached_property
    def reply_context_parts(self) -> list[Part]:
        """The trusted and untrusted parts, without the strings of a system message that are not its content."""
        all_parts = (*self._top_level_parts, *self._turn_parts)
        return [part for part in all_parts if part.role != "system" or _is_content(part)]

    @cached_property
    def system_texts(self) -> list[str]:
        return [part.text or "" for part in self.reply_context_parts if part.role == "system"]

    @cached_property
    def latest_user_index(self) -> int:
        """The index of the last message that a user wrote, where the current turn starts."""
        if not self.wire_format.expects_reply:
            return len(self.turns)
        return max((index for index, turn in enumerate(self.turns) if _is_user_turn(turn)), default=0)

    def is_history_part(self, part: Part) -> bool:
        """Whether `part` precedes the current turn. Leading and unanswered system messages are never history."""
        if not 0 <= part.message < self.latest_user_index:
            return False
        return _get_role(self.turns[part.message]) != "system" or part.message in self._answered_indexes

    @cached_property
    def latest_prompt(self) -> Part | None:
        """The last text of the latest user message."""
        parts = (part for part in reversed(self.content_parts) if part.message == self.latest_user_index)
        return next((part for part in parts if part.role == "user" and not part.is_tool_result), None)

    def is_merged_prompt(self, part: Part) -> bool:
        """Whether `part` is a user's text in the latest user message, and another text follows it there."""
        is_user_content = part.role == "user" and _is_content(part)
        return is_user_content and part.message == self.latest_user_index and part is not self.latest_prompt

    def is_executed_step(self, part: Part) -> bool:
        """Whether `part` is the model's own text or tool call, and a tool result follows it."""
        return part.role == "assistant" and 0 <= part.message < self._last_result_index

    def is_part_unanswered(self, part: Part) -> bool:
        """Whether no reply of the model follows `part`."""
        return part.message >= self._last_reply_index

    def find_optional_definitions(self, parts: Iterable[Part]) -> dict[Part, Part]:
        """Map each tool definition that has one of `parts` to that part, unless the tool choice requires the tool."""
        forced_names = find_forced_tool_names(self.body)
        part_by_address: dict[tuple[int, Location], Part] = {}
        for part in parts:
            if location := get_definition_location(part):
                container = self.body if part.message == TOP_LEVEL_INDEX else self.turns[part.message]
                if get_tool_name(container, location) not in forced_names:
                    part_by_address.setdefault((part.message, location), part)
        return {
            Part(None, DEFINITION_ROLE, index, part.path, location): part
            for (index, location), part in part_by_address.items()
        }

    @cached_property
    def _last_reply_index(self) -> int:
        return max((part.message for part in self._turn_parts if part.role == "assistant"), default=TOP_LEVEL_INDEX)

    @cached_property
    def _last_result_index(self) -> int:
        """Computed from `turns`, because `_turn_parts` omits the results of trusted tools."""
        return max((part.message for part in extract_parts(self.turns) if part.is_tool_result), default=0)

    @cached_property
    def _answered_indexes(self) -> range:
        roles = [*map(_get_role, self.turns)]
        start = next((index for index, role in enumerate(roles) if role != "system"), 0)
        return range(start, max((index for index, role in enumerate(roles) if role == "assistant"), default=0))

    @cached_property
    def _turn_parts(self) -> list[Part]:
        parts = assign_tool_roles(extract_parts(self.turns), self.turns, self._tool_roles)
        return [part.copy_with_overrides(role=DEFINITION_ROLE) if _is_definition(part) else part for part in parts]

    @cached_property
    def _top_level_parts(self) -> list[Part]:
        extractor, parts = PartExtractor(), []
        for key_index, (key, value) in enumerate(self.body.items()):
            if key == self.wire_format.turns_field:
                continue
            role = self.wire_format.get_field_role(key)
            if key in self.wire_format.stored_fields and value is not None:
                parts.append(Part(None, role, TOP_LEVEL_INDEX, key, (key,)))
            parts += extractor.extract_field(key, key_index, value, role, TOP_LEVEL_INDEX)
        return parts

    def _extract_item_references(self) -> Iterator[Part]:
        for index, turn in enumerate(self.turns):
            if turn.get("type") == "item_reference" or turn.keys() == {"id"}:
                yield Part(None, "tool", index, "id", ())

    def _validate_keys(self) -> None:
        """Some servers match keys case-insensitively, and would read `Role` where the check reads `role`."""
        for fields in (self.body, *self.turns, *(block for turn in self.turns for block in _get_blocks(turn))):
            for key in fields:
                if key not in _CASE_SENSITIVE_KEYS and (folded_key := key.casefold()) in _CASE_SENSITIVE_KEYS:
                    raise RequestFormatError(f"Write the key {folded_key} in lower case.")
        template_options = self.body.get("chat_template_kwargs")
        for key, value in [
            *self.body.items(),
            *(template_options.items() if isinstance(template_options, dict) else ()),
        ]:
            if value and (folded_key := key.casefold()) in self.wire_format.rejected_fields:
                raise RequestFormatError(
                    f"{folded_key} would change the prompt after it has been checked. Send messages instead."
                )


def _is_definition(part: Part) -> bool:
    """Whether `part` of a message is in a tool definition, as in a Responses `mcp_list_tools` item."""
    return part.path.startswith("tools[")


def _is_content(part: Part) -> bool:
    is_in_conversation = part.message != TOP_LEVEL_INDEX or part.role == "system"
    return bool(part.text and is_in_conversation and _CONTENT_PATH.fullmatch(part.path))


def _get_role(turn: Json) -> Role | None:
    return ROLE_NAMES.get(str(turn.get("role")).lower())


def _get_blocks(turn: Json) -> list[Json]:
    content = turn.get("content", turn.get("parts"))
    return [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []


def _is_user_turn(turn: Json) -> bool:
    blocks = _get_blocks(turn)  # Anthropic and Gemini put tool results in user messages
    return _get_role(turn) == "user" and not (blocks and all(map(_is_tool_result, blocks)))


def _is_tool_result(block: Json) -> bool:
    return block.get("type") == "tool_result" or not TOOL_RESULT_KEYS.isdisjoint(block)
