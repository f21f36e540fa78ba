"""Finds the tool that produced each tool result in a conversation, and assigns the role configured for that tool."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from promptweir.core.messages import ROLE_NAMES, Location, Part
from promptweir.core.policy import ToolRole

_CALL_ID_KEYS = ("call_id", "id", "toolUseId")
_RESULT_ID_KEYS = ("tool_call_id", "call_id", "tool_use_id", "toolUseId")
_CALL_TYPES = ("function_call", "custom_tool_call", "tool_use", "server_tool_use", "mcp_tool_use")
_CALL_WRAPPER_KEYS = ("function", "custom", "toolUse")
_RESULT_WRAPPER_KEYS = ("functionResponse", "function_response", "toolResult")


def assign_tool_roles(
    parts: Iterable[Part], messages: Sequence[Any], tool_roles: Mapping[str, ToolRole]
) -> Iterable[Part]:
    """Apply `tool_roles` to `parts`, which were extracted from `messages`. A trusted tool's parts are omitted."""
    if not tool_roles:
        return parts
    return _apply_roles(parts, dict(_find_tool_results(messages)), tool_roles)


def _apply_roles(
    parts: Iterable[Part], name_by_result: Mapping[tuple[int, Location], str], tool_roles: Mapping[str, ToolRole]
) -> Iterator[Part]:
    for part in parts:
        result_keys = ((part.message, part.location[:length]) for length in range(4 if part.role == "tool" else 0))
        tool_name = next((name_by_result[key] for key in result_keys if key in name_by_result), None)
        if tool_name is None or (role := tool_roles.get(tool_name, "tool")) == "tool":
            yield part
        elif role != "trusted":
            reassigned_part = part.copy_with_overrides(role=role)
            reassigned_part.is_tool_result = True
            yield reassigned_part


def _find_tool_results(messages: Sequence[Any]) -> Iterator[tuple[tuple[int, Location], str]]:
    """Yield each result's message index and location, with the name of its tool.

    Only messages and their direct blocks are read, so the content of a result cannot claim another tool's name.
    """
    name_by_call_id: dict[str, str] = {}
    for index, message in enumerate(messages):
        fields = _get_fields(message)
        objects: list[tuple[Location, Mapping[str, Any]]] = [((), fields)]
        message_type = str(fields.get("role") or fields.get("type"))
        is_result_message = ROLE_NAMES.get(message_type.lower()) == "tool" or message_type.endswith("_output")
        for key in () if is_result_message else ("content", "parts", "tool_calls"):
            if isinstance(blocks := fields.get(key), list | tuple):
                objects += [((key, block_index), _get_fields(block)) for block_index, block in enumerate(blocks)]
        for location, block in objects:
            block_type = str(block.get("type"))
            if location[:1] == ("tool_calls",) or block_type in _CALL_TYPES or "toolUse" in block:
                call = {**block, **_get_wrapped_fields(block, _CALL_WRAPPER_KEYS)}
                if call_id := _get_first_string(call, _CALL_ID_KEYS):
                    name_by_call_id[call_id] = _get_first_string(call, ("name",))
                continue
            if is_result_message or block_type.endswith("tool_result"):
                result = block
            elif block_type == "mcp_call":  # the call and its result are one item
                result, location = block, (*location, "output")
            else:
                result = _get_wrapped_fields(block, _RESULT_WRAPPER_KEYS)
            call_id = _get_first_string(result, _RESULT_ID_KEYS)
            if tool_name := name_by_call_id.get(call_id) or _get_first_string(result, ("tool_name", "name")):
                yield (index, location), tool_name


def _get_fields(value: Any) -> Mapping[str, Any]:
    fields = value.model_dump() if hasattr(value, "model_dump") else value
    return fields if isinstance(fields, Mapping) else {}


def _get_wrapped_fields(fields: Mapping[str, Any], keys: Iterable[str]) -> Mapping[str, Any]:
    return next((_get_fields(fields[key]) for key in keys if fields.get(key)), {})


def _get_first_string(fields: Mapping[str, Any], keys: Iterable[str]) -> str:
    return next((value for key in keys if isinstance(value := fields.get(key), str) and value), "")
