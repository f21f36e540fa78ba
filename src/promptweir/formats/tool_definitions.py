"""Locates the tool definition that contains a part, so that the whole definition can be dropped from a request."""

from typing import Any

from promptweir.core.messages import Location, Part
from promptweir.formats.json_values import Json, iterate_strings

DECLARATION_KEYS = ("functionDeclarations", "function_declarations")
TOOL_OPTION_FIELDS = ("tool_choice", "function_call", "toolConfig", "tool_config", "parallel_tool_calls")
"""Request fields that are invalid in a request without tools."""
TOOL_LIST_FIELDS = ("tools", "functions")


def get_definition_location(part: Part) -> Location:
    """Return the location of the innermost definition that contains `part`, or () if there is none.

    Gemini's function declarations and the members of a Responses namespace are nested in an item of `tools`.
    """
    location: Location = ()
    for key, index in zip(part.location[::2], part.location[1::2], strict=False):
        if key not in (*TOOL_LIST_FIELDS, *DECLARATION_KEYS) or not isinstance(index, int):
            break
        location += (key, index)
    return location


def find_forced_tool_names(request: Json) -> set[str]:
    """Return the strings of the request's tool choice, which include the name of each tool that it requires."""
    return {*iterate_strings([request.get(name) for name in TOOL_OPTION_FIELDS])}


def get_tool_name(container: Json, location: Location) -> str | None:
    definition: Any = container
    for key in location:
        definition = definition[key]
    if not isinstance(definition, dict):
        return None
    candidates = (definition, definition.get("function"), definition.get("custom"))
    return next((str(fields["name"]) for fields in candidates if isinstance(fields, dict) and "name" in fields), None)
