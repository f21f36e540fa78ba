"""Responses to the hook events of Claude Code and Codex. Each client ignores the other's way of replacing a result."""

import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from promptweir.core.errors import PromptweirError
from promptweir.core.messages import MAX_NESTING
from promptweir.formats.json_values import Json
from promptweir.screen.segments import WITHHELD

if TYPE_CHECKING:
    from promptweir.enforcement.json_redaction import JsonRedaction

RedactOutput = Callable[[Any, str], "JsonRedaction"]
"""Takes a tool's output and its name."""

_REDACTION_NOTICE = "The tool ran, and promptweir removed flagged text from its output. The source is unchanged."
_FAILED_TOOL_NOTICE = (
    "The output of a failed tool did not pass promptweir's check. A hook cannot replace it, so it is still in the "
    "conversation. Use /rewind or /clear before you continue."
)
_ENUM_VALUE = re.compile(r"[\w./+-]{0,24}", re.ASCII)


def respond_to_claude_code(event: Json | None, redact_output: RedactOutput) -> Json | None:
    """Return None to leave the result unchanged. `event` is None if the input was not a JSON object."""
    event = event or {}
    match event:
        case {"hook_event_name": "PostToolUse", "tool_response": output}:
            encoded_file = _extract_encoded_file(output) if event.get("tool_name") == "Read" else None
            notice, replacement = _screen_output(event, encoded_file or output, redact_output)
            if notice is None:
                return None
            if encoded_file:
                replacement = _build_withheld_read_output(output)
            elif replacement is None:
                is_block_list = str(event.get("tool_name")).startswith("mcp__") and isinstance(output, list)
                replacement = [{"type": "text", "text": WITHHELD}] if is_block_list else _withhold_strings(output)
            fields = {"hookEventName": "PostToolUse", "updatedToolOutput": replacement, "additionalContext": notice}
            return {"hookSpecificOutput": fields, "systemMessage": notice}
        case {"hook_event_name": "PostToolBatch", "tool_calls": list(tool_calls)}:
            # A failed tool has no PostToolUse event, and a PostToolUseFailure hook can neither replace nor stop.
            failed_calls = filter(_is_possible_failure, tool_calls)
            if not any(_screen_output(call, call["tool_response"], redact_output)[0] for call in failed_calls):
                return None
            reason = _FAILED_TOOL_NOTICE
        case _:
            reason = "promptweir expected a PostToolUse or PostToolBatch event as JSON. Check the hook's settings."
    return {"continue": False, "stopReason": reason}


def respond_to_codex(event: Json | None, redact_output: RedactOutput) -> Json | None:
    """Like `respond_to_claude_code`. Codex gives the model `reason` in place of the result."""
    event = event or {}
    match event:
        case {"hook_event_name": "PostToolUse", "tool_response": output}:
            notice, replacement = _screen_output(event, output, redact_output)
            if notice is None:
                return None
            reason = f"{notice}\n\n{WITHHELD if replacement is None else _serialize_output(replacement)}"
        case _:
            reason = "promptweir expected a PostToolUse event as JSON. Check the hook's settings."
    return {"decision": "block", "reason": reason}


def _screen_output(event: Json, output: Any, redact_output: RedactOutput) -> tuple[str | None, Any]:
    """Return a notice, or None if `output` is allowed, and the redacted output, or None if it is withheld."""
    try:
        redaction = redact_output(output, str(event.get("tool_name")))
    except Exception as error:  # both clients pass the result to the model if a hook crashes
        cause = str(error) if isinstance(error, PromptweirError) else f"The check failed with {type(error).__name__}."
    else:
        if redaction.verdict.error is None:
            return _REDACTION_NOTICE if redaction.verdict.blocked else None, redaction.value
        cause = redaction.verdict.error
    return f"The tool ran, and promptweir withheld its output because it could not check it. {cause}", None


def _is_possible_failure(tool_call: Any) -> bool:
    """The event has no error flag. Only a shell command or an MCP tool fails with text from outside Claude Code."""
    match tool_call:
        case {"tool_name": str(tool_name), "tool_response": output}:
            return tool_name.startswith("mcp__") or (isinstance(output, str) and output.startswith("Exit code "))
    return False


def _extract_encoded_file(read_output: Any) -> Json | None:
    """Convert an image or a PDF from Claude Code's Read tool to a block that the guard reads as an attachment."""
    match read_output:
        case {"type": "image" | "pdf" as file_type, "file": {"base64": str(data)}}:
            return {
                "type": "base64",
                "media_type": "image/*" if file_type == "image" else "application/pdf",
                "data": data,
            }
    return None


def _build_withheld_read_output(read_output: Json) -> Json:
    line_counts = {"numLines": 1, "startLine": 1, "totalLines": 1}
    return {
        "type": "text",
        "file": {"filePath": read_output["file"].get("filePath", ""), "content": WITHHELD, **line_counts},
    }


def _withhold_strings(value: Any, depth: int = 0) -> Any:
    """Claude Code uses the original if a replacement violates the tool's schema, so types and enum values are kept."""
    if isinstance(value, str) or depth > MAX_NESTING:
        return WITHHELD
    if isinstance(value, list):
        return [_withhold_strings(item, depth + 1) for item in value[:1]]
    if isinstance(value, dict):
        return {
            key: item if isinstance(item, str) and _ENUM_VALUE.fullmatch(item) else _withhold_strings(item, depth + 1)
            for key, item in value.items()
            if _ENUM_VALUE.fullmatch(key)
        }
    return value


def _serialize_output(output: Any) -> str:
    match output:
        case str():
            return output
        case {"content": list(blocks)}:  # an MCP result, whose media would reach the model as base64 text
            text_blocks = [
                block for block in blocks if not (isinstance(block, dict) and block.get("type") in ("image", "audio"))
            ]
            output = output | {"content": text_blocks}
    return json.dumps(output, ensure_ascii=False)
