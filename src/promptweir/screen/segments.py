"""Splits a conversation into the segments to score: each part alone, and then the boundaries between parts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from typing import Self

from promptweir.core.messages import Part, Role
from promptweir.core.verdict import Evidence

BOUNDARY_CHARS = 400
"""Characters joined on each side of a boundary. Text further away is scored within its own part."""
PLACEHOLDER = "[removed]"
"""Replaces a blocked string in the history of a proxied request."""
WITHHELD = "[This content was withheld.]"
"""Replaces a blocked message or tool result in an agent framework."""
PLACEHOLDERS = frozenset({PLACEHOLDER, WITHHELD})
"""Never scored, and never counted as a turn, so the turns on either side of one are still joined."""
_PROSE_PATH = re.compile(r"(.*\.)?(content|text|output|parts)(\[\d+\])?")


@dataclass(slots=True)
class PartSlice:
    part: Part
    start: int
    text: str


@dataclass(slots=True)
class TextSegment:
    slices: Sequence[PartSlice]
    text: str
    separator: str = ""

    @classmethod
    def from_slices(cls, slices: Sequence[PartSlice], separator: str) -> Self:
        return cls(slices, separator.join([part_slice.text for part_slice in slices]), separator)

    @property
    def role(self) -> Role:
        return self.slices[0].part.role

    def map_evidence_to_parts(self, evidence: Evidence) -> Iterator[Evidence]:
        """Yield `evidence` once for each part that its span overlaps, last part first, with offsets in that part."""
        end = len(self.text)
        for part_slice in reversed(self.slices):
            start = end - len(part_slice.text)
            left, right = max(evidence.span[0], start), min(evidence.span[1], end)
            if left < right:
                span = (left - start + part_slice.start, right - start + part_slice.start)
                reason = evidence.reason + (", when joined with the text around it" if len(self.slices) > 1 else "")
                yield replace(
                    evidence, message=part_slice.part.message, part=part_slice.part.path, span=span, reason=reason
                )
            end = start - len(self.separator)


def extract_segments(parts: Sequence[Part], joined_turns: int) -> Iterator[TextSegment]:
    full_slices = [PartSlice(part, 0, part.text) for part in parts if part.text and part.text not in PLACEHOLDERS]
    for part_slice in full_slices:
        yield TextSegment([part_slice], part_slice.text)
    if len(full_slices) < 2:
        return
    prose_paths = set(filter(_PROSE_PATH.fullmatch, {part.path for part in parts}))
    prose_slices = [part_slice for part_slice in full_slices if part_slice.part.path in prose_paths]
    # Providers concatenate the parts of a message, some without a separator.
    for _, group in groupby(prose_slices, attrgetter("part.message", "part.role")):
        if len(slices := list(group)) > 1:
            boundary_slices = [end for part_slice in slices for end in _slice_prefix_and_suffix(part_slice)]
            yield from (TextSegment.from_slices(boundary_slices, "\n"), TextSegment.from_slices(boundary_slices, ""))
    if joined := join_user_turns([part_slice.part for part_slice in prose_slices], joined_turns):
        yield joined


def is_user_text(part: Part) -> bool:
    """Whether `part` is text that a user wrote, as opposed to an id, a name or a tool result."""
    return bool(part.text and part.role == "user" and not part.is_tool_result and _PROSE_PATH.fullmatch(part.path))


def join_user_turns(parts: Sequence[Part], joined_turns: int) -> TextSegment | None:
    """Join the start of the last user text to the end of the turns before it. Return None if there is one turn."""
    user_parts = [part for part in parts if part.role == "user" and not part.is_tool_result]
    turn_indexes = sorted({part.message for part in user_parts})[-joined_turns:]
    if not joined_turns or len(turn_indexes) < 2:
        return None
    *earlier, latest = (PartSlice(part, 0, part.text or "") for part in user_parts if part.message >= turn_indexes[0])
    return TextSegment.from_slices(
        [*_slice_suffix(earlier), PartSlice(latest.part, 0, latest.text[:BOUNDARY_CHARS])], " "
    )


def _slice_prefix_and_suffix(part_slice: PartSlice) -> list[PartSlice]:
    if len(part_slice.text) <= 2 * BOUNDARY_CHARS:
        return [part_slice]
    return [PartSlice(part_slice.part, 0, part_slice.text[:BOUNDARY_CHARS]), *_slice_suffix([part_slice])]


def _slice_suffix(slices: Sequence[PartSlice]) -> list[PartSlice]:
    """Return the last `BOUNDARY_CHARS` characters of `slices`."""
    suffix_slices, remaining_chars = [], BOUNDARY_CHARS
    for part_slice in reversed(slices):
        if remaining_chars > 0:
            start = max(0, len(part_slice.text) - remaining_chars)
            suffix_slices.append(PartSlice(part_slice.part, start, part_slice.text[start:]))
            remaining_chars -= len(part_slice.text)
    return suffix_slices[::-1]
