"""Providers' wire formats: where a request holds text, and how replies, streams and errors are structured.

To add a format, subclass `WireFormat` and `StreamTerminator` in one module and list it in `WIRE_FORMATS`.
"""

from collections.abc import Container

from promptweir.formats.anthropic import AnthropicMessages
from promptweir.formats.base import WireFormat
from promptweir.formats.gemini import GeminiContent, GeminiContentStream
from promptweir.formats.ollama import OllamaChat, OllamaGenerate
from promptweir.formats.openai_chat import ChatCompletions
from promptweir.formats.openai_completions import LegacyCompletions
from promptweir.formats.openai_responses import ResponsesCompaction, ResponsesFormat

__all__ = ["API_PATH_PREFIXES", "GEMINI", "OPENAI_CHAT", "WIRE_FORMATS", "WireFormat", "select_wire_format"]

OPENAI_CHAT = ChatCompletions()
GEMINI = GeminiContent()
WIRE_FORMATS: tuple[WireFormat, ...] = (
    *(OPENAI_CHAT, ResponsesFormat(), ResponsesCompaction(), LegacyCompletions(), AnthropicMessages()),
    *(GEMINI, GeminiContentStream(), OllamaChat(), OllamaGenerate()),
)
API_PATH_PREFIXES = ("/v1/", "/v1beta/", "/v1alpha/", "/openai/", "/api/")
"""Every provider's path starts with one of these."""


def select_wire_format(path: str, header_names: Container[str] = ()) -> WireFormat:
    """Return the format whose errors and credentials apply to a request. The default is `OPENAI_CHAT`."""
    for wire_format in WIRE_FORMATS:
        if wire_format.identifying_header and wire_format.identifying_header in header_names:
            return wire_format
    return next((wire_format for wire_format in WIRE_FORMATS if wire_format.matches_path(path)), OPENAI_CHAT)
