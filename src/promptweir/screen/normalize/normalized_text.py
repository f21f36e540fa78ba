"""Rewritten text with a mapping from each character back to the original text."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate

Span = tuple[int, int]
Edit = tuple[int, int, str]


@dataclass(slots=True)
class NormalizedText:
    """One step in a chain of rewrites. A method that changes nothing returns `self`."""

    text: str
    obfuscations: frozenset[str] = frozenset()
    _parent: NormalizedText | None = None
    _get_parent_span: Callable[[int], Span] | None = None  # character index -> span in the parent
    _decoded_spans: tuple[str, list[Span]] | None = None  # the obfuscation this step decoded, and its parent spans

    def map_to_source_span(self, start: int, end: int) -> Span:
        """Return the span of the original text that produced the non-empty `text[start:end]`."""
        if self._parent is None or self._get_parent_span is None:
            return start, end
        return self._parent.map_to_source_span(self._get_parent_span(start)[0], self._get_parent_span(end - 1)[1])

    def find_obfuscations(self, source_span: Span) -> tuple[str, ...]:
        """Return the names of the obfuscations that were decoded within `source_span` of the original text."""
        if self._parent is None:
            return ()
        names = self._parent.find_obfuscations(source_span)
        if self._decoded_spans is None or self._decoded_spans[0] in names:
            return names
        name, spans = self._decoded_spans
        map_span = self._parent.map_to_source_span
        index = bisect_right(spans, source_span[0], key=lambda span: map_span(*span)[1])
        return (*names, name) if index < len(spans) and map_span(*spans[index])[0] < source_span[1] else names

    def apply_edits(self, edits: Iterable[Edit], obfuscation: str | None = None) -> NormalizedText:
        """Apply `edits`, which must be in ascending order and must not overlap."""
        fragments: list[str] = []
        mappings: list[tuple[int, int, int, int]] = []  # new start, new end, old start, old end
        input_offset = output_offset = 0
        for start, end, replacement in edits:
            fragments += (self.text[input_offset:start], replacement)
            output_offset += start - input_offset
            mappings.append((output_offset, output_offset + len(replacement), start, end))
            output_offset += len(replacement)
            input_offset = end
        if not mappings:
            return self

        def get_parent_span(index: int) -> Span:
            mapping_count = bisect_right(mappings, index, key=lambda mapping: mapping[0])
            _, new_end, start, end = mappings[mapping_count - 1] if mapping_count else (0, 0, 0, 0)
            return (start, end) if index < new_end else (end + index - new_end, end + index - new_end + 1)

        text = "".join(fragments) + self.text[input_offset:]
        if obfuscation is None:
            return NormalizedText(text, self.obfuscations, self, get_parent_span)
        decoded_spans = obfuscation, [mapping[2:] for mapping in mappings]
        return NormalizedText(text, self.obfuscations | {obfuscation}, self, get_parent_span, decoded_spans)

    def replace_matches(
        self, pattern: re.Pattern[str], get_replacement: Callable[[str], str | None], obfuscation: str | None = None
    ) -> NormalizedText:
        """Replace each match of `pattern`, unless `get_replacement` returns None or the same text."""
        if not (first_match := pattern.search(self.text)):
            return self
        edits = (
            (*match.span(), replacement)
            for match in pattern.finditer(self.text, first_match.start())
            if (replacement := get_replacement(match[0])) is not None and replacement != match[0]
        )
        return self.apply_edits(edits, obfuscation)

    def translate_characters(self, table: Mapping[int, str]) -> NormalizedText:
        """Replace each character. `table` must have an entry for every code point."""
        text = self.text.translate(table)
        if text == self.text:
            return self
        end_offsets: list[int] = []

        def get_parent_span(index: int) -> Span:
            if not end_offsets:  # computed lazily, because most texts produce no evidence
                end_offsets.extend(accumulate(len(table[ord(character)]) for character in self.text))
            parent_index = bisect_right(end_offsets, index)
            return parent_index, parent_index + 1

        return NormalizedText(text, self.obfuscations, self, get_parent_span)


class CharacterTable(dict[int, str]):
    """A `str.translate` table that computes and caches its entries with `convert_character`."""

    _MAX_ENTRIES = 1 << 16  # a text can contain a million distinct code points

    def __init__(self, convert_character: Callable[[str], str]) -> None:
        self._convert_character = convert_character

    def __missing__(self, code_point: int) -> str:
        replacement = self._convert_character(chr(code_point))
        if len(self) < self._MAX_ENTRIES:
            self[code_point] = replacement
        return replacement
