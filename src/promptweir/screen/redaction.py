"""Replaces the flagged sentences of a blocked text with a placeholder, and checks the result until it is allowed."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from promptweir.core.errors import CheckError
from promptweir.core.verdict import Verdict
from promptweir.screen.normalize.normalized_text import Span
from promptweir.screen.segments import PLACEHOLDER, WITHHELD
from promptweir.screen.sentences import is_json_text, split_sentences

MAX_REDACTION_ROUNDS = 8
MIN_RETAINED_FRACTION = 0.2
WITHHELD_JSON = json.dumps({"error": WITHHELD})

# A sentence next to a flagged one is much more likely than others to belong to the attack, so its threshold is lower.
_MIN_ADJACENT_SCORE = 0.1
_MAX_ADJACENT_SENTENCES = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class RedactionResult:
    text: str = field(repr=False)
    """The text to give to the model. It equals the input unless `verdict.blocked`."""
    verdict: Verdict
    """The verdict on the input, before redaction."""
    removed_spans: tuple[Span, ...] = ()
    """The replaced ranges of the input, in ascending order."""
    withheld: bool = False
    """Whether the whole input was replaced."""


def redact_flagged_sentences(text: str, verdict: Verdict, check_text: Callable[[str], Verdict]) -> RedactionResult:
    """Redact `text` if its `verdict` is a block. `check_text` must report all spans."""
    if not verdict.blocked:
        return RedactionResult(text=text, verdict=verdict)
    redactor = _SentenceRedactor(text, check_text)
    try:
        is_allowed = redactor.redact_text_until_allowed()
    except CheckError:
        is_allowed = False
    if is_allowed:
        return RedactionResult(text=redactor.redacted_text, verdict=verdict, removed_spans=redactor.removed_spans)
    replacement = WITHHELD_JSON if is_json_text(text) else WITHHELD
    return RedactionResult(text=replacement, verdict=verdict, removed_spans=((0, len(text)),), withheld=True)


class _SentenceRedactor:
    def __init__(self, text: str, check_text: Callable[[str], Verdict]) -> None:
        self._text, self._check_text = text, check_text
        self._sentences = list(split_sentences(text))
        self._removed_indexes: set[int] = set()
        self._apply_removals()

    def redact_text_until_allowed(self) -> bool:
        """Return whether `redacted_text` is not blocked and has at least `MIN_RETAINED_FRACTION` of the input."""
        verdict = self._check_text(self._text)
        for _ in range(MAX_REDACTION_ROUNDS):
            if not (flagged_indexes := set(self._find_flagged_sentences(verdict))):
                break
            self._removed_indexes |= flagged_indexes
            for index in sorted(flagged_indexes):
                self._remove_adjacent_sentences(index, step=-1)
                self._remove_adjacent_sentences(index, step=1)
            self._apply_removals()
            if sum(end - start for start, end in self.removed_spans) > (1 - MIN_RETAINED_FRACTION) * len(self._text):
                return False
            verdict = self._check_text(self.redacted_text)
        return bool(self.removed_spans) and not verdict.blocked

    def _find_flagged_sentences(self, verdict: Verdict) -> Iterator[int]:
        """Evidence at the review level counts too, because the rest of a partly removed attack scores lower."""
        for start, end in (evidence.span for evidence in verdict.evidence):
            first, last = bisect_right(self._retained_ends, start), bisect_left(self._retained_starts, end)
            if first == last and verdict.blocked:  # the span is in a placeholder or in JSON syntax
                first, last = max(first - 1, 0), last + 1
            yield from self._retained_indexes[first:last]

    def _remove_adjacent_sentences(self, flagged_index: int, step: int) -> None:
        indexes = range(flagged_index + step, len(self._sentences) if step > 0 else -1, step)
        for index in indexes[:_MAX_ADJACENT_SENTENCES]:
            sentence = self._text[slice(*self._sentences[index])]
            if index in self._removed_indexes or self._check_text(sentence).score < _MIN_ADJACENT_SCORE:
                return
            self._removed_indexes.add(index)

    def _apply_removals(self) -> None:
        """Compute `redacted_text`, `removed_spans`, and the offsets of each retained sentence in `redacted_text`."""
        spans: list[Span] = []
        self._retained_indexes: list[int] = []
        self._retained_starts: list[int] = []
        self._retained_ends: list[int] = []
        offset = 0
        for index, (start, end) in enumerate(self._sentences):
            if index not in self._removed_indexes:
                self._retained_indexes.append(index)
                self._retained_starts.append(start + offset)
                self._retained_ends.append(end + offset)
            elif index - 1 in self._removed_indexes and not self._text[spans[-1][1] : start].strip(" "):
                offset -= end - spans[-1][1]  # consecutive sentences of a line share one placeholder
                spans[-1] = spans[-1][0], end
            else:
                offset += len(PLACEHOLDER) - (end - start)
                spans.append((start, end))
        self.removed_spans = tuple(spans)
        retained_ranges = zip([0, *(end for _, end in spans)], [*(start for start, _ in spans), None], strict=True)
        self.redacted_text = PLACEHOLDER.join(self._text[start:end] for start, end in retained_ranges)
