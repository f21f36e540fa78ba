"""Selects the token ranges that the encoder scores, and their order.

The first stage scores overlapping spans that cover every token. Windows are then centered on the highest-scoring
spans, so that no fixed grid splits an attack.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class WindowRange(NamedTuple):
    start: int
    end: int
    escalation_margin: float
    """The margin of the span that the window was selected for."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WindowLayout:
    """Sizes in tokens. A span starts every `stride` tokens and is two strides long."""

    stride: int
    window_tokens: int
    single_window_tokens: int
    """A text up to this length is scored as one window, which is cheaper than two."""

    @property
    def span_tokens(self) -> int:
        return 2 * self.stride

    def count_spans(self, token_count: int) -> int:
        return max(1, -(-token_count // self.stride) - 1)

    def get_overlapping_spans(self, start: int, end: int) -> slice:
        """Return the indexes of the spans whose logits contribute to the window from `start` to `end`."""
        return slice(start // self.stride, self.count_spans(end))

    def compute_log2_length_ratio(self, token_count: int) -> float:
        return math.log2(max(1.0, token_count / self.single_window_tokens))

    def select_windows(
        self, span_margins: NDArray[np.floating], token_count: int, min_margin: float = 0.0
    ) -> Iterator[WindowRange]:
        """Yield windows that cover every span with at least `min_margin`, in descending order of margin."""
        escalated_spans = np.flatnonzero(~(span_margins < min_margin))  # NaN is escalated
        if token_count <= self.single_window_tokens:
            if len(escalated_spans):
                yield WindowRange(0, token_count, float(span_margins.max()))
            return
        is_covered = np.zeros(len(span_margins), dtype=bool)
        padding = (self.window_tokens - self.span_tokens) // 2
        for index in escalated_spans[np.argsort(-span_margins[escalated_spans], kind="stable")].tolist():
            if is_covered[index]:
                continue
            start = min(max(0, index * self.stride - padding), token_count - self.window_tokens)
            end = start + self.window_tokens
            is_covered[-(-start // self.stride) : None if end == token_count else end // self.stride - 1] = True
            yield WindowRange(start, end, float(span_margins[index]))
