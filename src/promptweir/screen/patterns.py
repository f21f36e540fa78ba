"""Matches many regular expressions against one text, in linear time."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import re2

from promptweir.core.errors import CheckError, SettingsError
from promptweir.screen.normalize.normalized_text import Span

_OPTIONS = re2.Options()
_OPTIONS.case_sensitive = False
_OPTIONS.log_errors = False
_OPTIONS.max_mem = 32 << 20


class PatternSet:
    """Case-insensitive, unless a pattern contains `(?-i)`."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._set = re2.Set.SearchSet(_OPTIONS)
        # RE2 reports "out of memory" as "no match". The empty pattern always matches, which distinguishes the two.
        for pattern in (*patterns, ""):
            try:
                self._set.Add(pattern)
            except re2.error:
                raise SettingsError(f"Not valid in RE2, which has no lookaround or backreferences: {pattern}") from None
        try:
            self._set.Compile()
        except re2.error:
            raise SettingsError(
                "The patterns are too large to compile together. Shorten their {m,n} repeats."
            ) from None

    def find_matching_indexes(self, text: str) -> list[int]:
        if not (indexes := self._set.Match(encode_text(text))):
            raise CheckError("The pattern matcher ran out of memory.")
        return sorted(indexes)[:-1]

    def iterate_spans(self, index: int, text: str) -> Iterator[Span]:
        """Yield the non-overlapping matches of pattern `index`, as character offsets."""
        return (match.span() for match in compile_pattern(self._patterns[index]).finditer(encode_text(text).decode()))

    def count_matches(self, index: int, text: str) -> int:
        return sum(1 for _ in self.iterate_spans(index, text))


def encode_text(text: str) -> bytes:
    return text.encode(errors="replace")  # a lone surrogate becomes one "?", which preserves character offsets


@cache
def compile_pattern(pattern: str) -> Any:
    return re2.compile(pattern, _OPTIONS)
