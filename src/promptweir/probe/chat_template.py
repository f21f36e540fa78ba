"""Render messages with a chat template and tokenize them, so that only the template can emit a control token."""

import re
import secrets
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from typing import Any

from jinja2 import TemplateError

from promptweir.core.errors import CheckError, InputTooLargeError
from promptweir.core.messages import GuardInput
from promptweir.formats.generic import extract_parts
from promptweir.probe.conversation import TemplateMessage, count_leading_system_messages, normalize_messages
from promptweir.probe.prompt import Span, TokenizedPrompt

MAX_CHARS_PER_TOKEN = 32
"""Input with more characters than this for each token of the limit is rejected before tokenization."""


class ChatTemplate(ABC):
    """Escaping and span tracking for all backends. A subclass supplies the template engine and the tokenizer."""

    def __init__(self, control_tokens: Iterable[str]) -> None:
        longest_first = sorted(control_tokens, key=len, reverse=True)
        self._control_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @abstractmethod
    def _apply_template(self, messages: list[TemplateMessage]) -> str:
        """Return the rendered conversation, ending with the generation prompt."""

    @abstractmethod
    def _tokenize_segments(self, pieces: list[str]) -> tuple[list[int], list[Span]]:
        """Return token ids, and each token's character span in the concatenated `pieces`.

        Pieces at odd indexes are control tokens. Pieces at even indexes must produce no control token.
        """

    def encode_prompt(self, guard_input: GuardInput, max_tokens: int) -> TokenizedPrompt:
        """Raise `InputTooLargeError` for a prompt of more than `max_tokens`. Prompts are never truncated."""
        messages = normalize_messages(guard_input)
        length_error = InputTooLargeError(f"The prompt is over the limit of {max_tokens:,} tokens. Send less.")
        if sum(len(part.text or "") for part in extract_parts(messages)) > MAX_CHARS_PER_TOKEN * max(max_tokens, 64):
            raise length_error
        pieces, character_spans = self._render_segments(messages)
        ids, offsets = self._tokenize_segments(pieces)
        if len(ids) > max_tokens:
            raise length_error
        if not ids:
            raise CheckError("The prompt is empty.")
        token_starts, token_ends = [start for start, _ in offsets], [end for _, end in offsets]
        message_spans = {
            index: (bisect_right(token_ends, start), bisect_left(token_starts, end))
            for index, (start, end) in character_spans.items()
        }
        start = min((start for start, _ in message_spans.values()), default=0)
        end = max((end for _, end in message_spans.values()), default=len(ids))
        return TokenizedPrompt(ids, start, end, message_spans) if start < end else TokenizedPrompt(ids, 0, len(ids))

    def _render_segments(self, messages: list[TemplateMessage]) -> tuple[list[str], dict[int, Span]]:
        """Return alternating text and control-token pieces, and the character span of each untrusted message.

        During rendering, markers with a random `nonce` replace control tokens in the input (`t`) and delimit the start
        (`s`) and end (`e`) of each message.
        """
        nonce = f"pw{secrets.randbits(96)}"
        escaped_tokens: list[str] = []

        def escape_token(match: re.Match[str]) -> str:
            escaped_tokens.append(match[0])
            return f"{nonce}t{len(escaped_tokens) - 1};"

        def escape_value(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {escape_value(key): escape_value(child) for key, child in value.items()}
            if isinstance(value, list | tuple):
                return [escape_value(child) for child in value]
            if isinstance(value, int | float | None):
                return value
            return self._control_pattern.sub(escape_token, str(value))

        marked_messages = escape_value(messages)
        first_untrusted_index = count_leading_system_messages(messages)
        for index, message in enumerate(marked_messages):
            if index >= first_untrusted_index and (text := message["content"].strip()):
                message["content"] = message["content"].replace(text, f"{nonce}s{index};{text}{nonce}e{index};", 1)
        try:
            rendered = self._apply_template(marked_messages)
            rendered.encode()
        except UnicodeError:
            raise CheckError("The prompt is not valid Unicode: it contains a lone surrogate.") from None
        except (TemplateError, TypeError) as error:  # the original message may contain prompt text
            raise CheckError(
                "The model's chat template rejects these messages. Check their roles and order."
            ) from error
        return self._resolve_markers(rendered, nonce, escaped_tokens)

    def _resolve_markers(
        self, rendered: str, nonce: str, escaped_tokens: list[str]
    ) -> tuple[list[str], dict[int, Span]]:
        pieces: list[str] = []
        starts: dict[int, int] = {}
        ends: dict[int, int] = {}
        offset = 0
        for piece in self._control_pattern.split(rendered):
            fragments = re.split(rf"{nonce}([tse]\d+);", piece)
            for position, fragment in enumerate(fragments):
                if position % 2:
                    marker_type, index = fragment[0], int(fragment[1:])
                    fragments[position] = escaped_tokens[index] if marker_type == "t" else ""
                    if marker_type == "s":
                        starts.setdefault(index, offset)
                    elif marker_type == "e":
                        ends[index] = offset
                offset += len(fragments[position])
            pieces.append("".join(fragments))
        # If the template dropped one of a message's markers, the span extends to that end of the prompt.
        return pieces, {index: (starts.get(index, 0), ends.get(index, offset)) for index in starts.keys() | ends.keys()}
