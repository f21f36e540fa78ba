"""How providers mark media blocks, inline files and encrypted values."""

import re
from collections.abc import Mapping
from typing import Any

from promptweir.formats.attachments import DATA_URL

_ANY_IMAGE = "image/*"
_ANY_FILE = "application/octet-stream"
_BINARY_BLOCK_TYPE = re.compile(
    r"(input_|output_)?(image|audio|video)(_url)?|redacted_thinking|computer_screenshot|image_generation_call"
)
_FILE_BLOCK_TYPE = re.compile(r"(input_|output_)?file(_url)?|base64|url|media|resource|text-plain")
_GEMINI_FILE_KEYS = frozenset({"inlineData", "inline_data", "fileData", "file_data"})
_MEDIA_TYPE_KEYS = ("media_type", "mime_type", "mimeType")
_INLINE_KEYS = frozenset({"data", "file_data", "base64", "blob", "images", "value"})
_REFERENCE_KEYS = frozenset({"url", "image_url", "file_url", "file_id", "fileUri", "file_uri", "result"})
_ENCRYPTED_KEYS = frozenset(
    {"encrypted_content", "encrypted_index", "signature", "thoughtSignature", "thought_signature"}
)
_ENCRYPTED_VALUE = re.compile(r"[\w+/=-]{40,}")


def get_block_media_type(fields: Mapping[Any, Any], enclosing_media_type: str) -> str:
    """Return the declared or implied media type of a media block, or "" for any other object."""
    media_type = enclosing_media_type
    if isinstance(block_type := fields.get("type"), str):
        if _BINARY_BLOCK_TYPE.fullmatch(block_type):
            media_type = _ANY_IMAGE
        else:
            media_type = (media_type or _ANY_FILE) if _FILE_BLOCK_TYPE.fullmatch(block_type) else ""
    elif "blob" in fields and "uri" in fields:  # an MCP resource
        media_type = _ANY_FILE
    if not media_type:
        return ""
    return next((value for key in _MEDIA_TYPE_KEYS if isinstance(value := fields.get(key), str) and value), media_type)


def get_field_media_type(key: str, *, is_message_field: bool) -> str:
    """Return the media type that `key` implies, or "". Gemini and Ollama mark media by key, not by `type`."""
    if key == "images" and is_message_field:  # in a nested object, that key is a tool's own data
        return _ANY_IMAGE
    return _ANY_FILE if key in _GEMINI_FILE_KEYS else ""


def is_inline_data(key: str, value: object) -> bool:
    """Whether `value`, in a media block, is the content of a file."""
    if isinstance(value, str) and DATA_URL.match(value):
        return key in _INLINE_KEYS or key in _REFERENCE_KEYS
    return key in _INLINE_KEYS and (isinstance(value, bytes) or (isinstance(value, str) and " " not in value))


def is_opaque_value(key: str, value: str, media_type: str) -> bool:
    """Whether `value` is encrypted or refers to a file. A value with a space is checked as text in any block."""
    if key in _ENCRYPTED_KEYS:
        return bool(_ENCRYPTED_VALUE.fullmatch(value))
    return bool(media_type) and key in _REFERENCE_KEYS and " " not in value
