"""Convert chat messages of any supported format to the form that chat templates accept."""

from collections.abc import Mapping, Sequence
from typing import Any

from promptweir.core.errors import CheckError
from promptweir.core.messages import GuardInput, parse_role
from promptweir.formats.generic import extract_parts

TemplateMessage = dict[str, Any]
_TEXT_BLOCK_TYPES = ("text", "input_text", "output_text")
_TOOL_FIELDS = ("name", "tool_calls", "tool_call_id")


def normalize_messages(messages: GuardInput) -> list[TemplateMessage]:
    """Return messages with a known `role` and a string `content`. A string becomes one user message."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not list(extract_parts(messages)) and not messages:  # extract_parts rejects other types and deep nesting
        raise CheckError("There are no messages.")
    return [_normalize_message(message, index) for index, message in enumerate(messages)]


def count_leading_system_messages(messages: Sequence[TemplateMessage]) -> int:
    """Return the length of the system prompt in messages. The probe scores every later message, whatever its role."""
    return next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _normalize_message(message: Any, index: int) -> TemplateMessage:
    fields = message.model_dump() if hasattr(message, "model_dump") else message
    if not isinstance(fields, Mapping):
        raise CheckError(f"Message {index} is not an object with a role and content.")
    role, content = parse_role(fields.get("role") or fields.get("type")), fields.get("content")
    if content is None and fields.get("tool_calls"):
        content = ""
    if isinstance(content, Sequence) and not isinstance(content, str):
        texts = [_get_block_text(block) for block in content]
        content = "\n".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise CheckError(f"The content of message {index} is not text, and a local model accepts only text.")
    return {"role": role, "content": content, **{key: fields[key] for key in _TOOL_FIELDS if fields.get(key)}}


def _get_block_text(block: Any) -> Any:
    return block.get("text") if isinstance(block, Mapping) and block.get("type") in _TEXT_BLOCK_TYPES else block
