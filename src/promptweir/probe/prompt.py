"""A tokenized prompt, with the token spans of its untrusted messages."""

from collections.abc import Mapping
from dataclasses import dataclass, field

Span = tuple[int, int]
"""A half-open range of indexes."""


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    ids: list[int] = field(repr=False)
    start: int
    """The index of the first untrusted token. Earlier tokens belong to the template and the system prompt."""
    end: int
    """The index after the last untrusted token. Later tokens are the template's generation prompt."""
    message_spans: Mapping[int, Span] = field(default_factory=dict)
    """The token span of each untrusted message, by message index."""
