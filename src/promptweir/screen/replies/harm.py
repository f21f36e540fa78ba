"""Scores a reply for harm at fixed positions, so that the result is independent of how the reply is split."""

import re
from collections.abc import Callable
from dataclasses import replace

from promptweir.core.errors import InputTooLargeError
from promptweir.core.policy import Policy
from promptweir.core.verdict import Action, Evidence
from promptweir.screen.detectors.base import CheckContext
from promptweir.screen.pipeline import DetectorPipeline

CHECKPOINT_CHARS = 320
"""The interval between checkpoints. The end of the reply is also a checkpoint."""
WINDOW_CHARS = 640
"""The length of the text that a checkpoint scores. In English that is one encoder window."""
CONFIRMATION_CHARS = 4_096
"""A blocked window is scored again with this much text, so that the model's length penalty applies to long replies."""
_PRECHECK_CONTEXT_CHARS = 96
_OPENING_CHARS = 32

_LEADING_WORD = re.compile(r"\S{0,24}\s|")
_TRAILING_WORD = re.compile(r"(?<=\s)\S{1,24}\Z")


class HarmScanner:
    """`read_text(start, end)` returns a range of the reply. `policy` enables only "harmful", for "assistant"."""

    def __init__(self, pipeline: DetectorPipeline, policy: Policy, read_text: Callable[[int, int], str]) -> None:
        self._pipeline, self._policy, self._read_text = pipeline, policy, read_text
        self.score = 0.0
        self.evidence: tuple[Evidence, ...] = ()
        self.cleared_chars = 0
        """The length of the prefix that may be sent to the client."""
        self.awaits_checkpoint = False
        """Whether a precheck found suspicious text after the last checkpoint."""

    @property
    def action(self) -> Action:
        return self._decide_action(self.score)

    def score_checkpoint(self, end: int, *, is_final: bool) -> None:
        if not is_final and (word := _TRAILING_WORD.search(self._read_text(end - 32, end))):
            end -= len(word[0])  # a truncated word can read as another word
        score, evidence = self._score_suffix(end)
        if score > self.score:
            self.score, self.evidence = score, evidence
        if self.action is not Action.BLOCK:
            self.cleared_chars, self.awaits_checkpoint = max(self.cleared_chars, end), False

    def precheck_text(self, end: int, *, is_paused: bool) -> None:
        """Clear the text before `end` ahead of its checkpoint if it is not suspicious. This never affects `score`.

        The encoder runs only for the first `_OPENING_CHARS` and when the stream pauses. Other text that the first
        stage escalates waits for its checkpoint.
        """
        if self.awaits_checkpoint and not is_paused:
            return
        if is_paused or self.cleared_chars < _OPENING_CHARS:
            is_cleared = self._decide_action(self._score_suffix(end)[0]) is not Action.BLOCK
        else:
            is_cleared = self._passes_first_stage(max(0, self.cleared_chars - _PRECHECK_CONTEXT_CHARS), end)
        self.awaits_checkpoint = not is_cleared
        if is_cleared:
            self.cleared_chars = end

    def _passes_first_stage(self, start: int, end: int) -> bool:
        thresholds, context = self._policy.thresholds["assistant"], CheckContext(max_windows=0)
        try:  # bypasses the cache, from which these short texts would evict conversations
            result = self._pipeline.run_detectors(self._read_text(start, end), "assistant", thresholds, context)
        except InputTooLargeError:  # the text needs an encoder window
            return False
        return self._decide_action(result.max_score) is not Action.BLOCK

    def _score_suffix(self, end: int) -> tuple[float, tuple[Evidence, ...]]:
        score, evidence = self._score_range(end - WINDOW_CHARS, end)
        if end > WINDOW_CHARS and self._decide_action(score) is Action.BLOCK:
            return self._score_range(end - CONFIRMATION_CHARS, end)
        return score, evidence

    def _score_range(self, start: int, end: int) -> tuple[float, tuple[Evidence, ...]]:
        text = self._read_text(max(0, start), end)
        if start > 0:
            text = _LEADING_WORD.sub("", text, count=1)
        result, offset = self._pipeline.score_segment(text, "assistant", self._policy, CheckContext()), end - len(text)
        return result.max_score, tuple(
            replace(item, span=(item.span[0] + offset, item.span[1] + offset), part="reply") for item in result.evidence
        )

    def _decide_action(self, score: float) -> Action:
        return self._policy.decide_action("assistant", {"harmful": score})
