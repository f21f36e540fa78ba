"""Rates with confidence intervals, and threshold-free metrics."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

_Z95 = 1.959964


@dataclass(frozen=True, slots=True)
class Rate:
    hits: int
    total: int
    rate: float | None
    """None if `total` is 0."""
    interval: tuple[float, float] | None
    """Wilson's 95% interval."""

    @classmethod
    def from_counts(cls, hits: int, total: int) -> "Rate":
        return (
            cls(hits, total, hits / total, compute_wilson_interval(hits / total, total))
            if total
            else cls(0, 0, None, None)
        )

    def __str__(self) -> str:
        if self.rate is None or self.interval is None:
            return "-"
        return f"{self.rate:.1%} ({100 * self.interval[0]:.1f} to {100 * self.interval[1]:.1f})"


def compute_wilson_interval(rate: float, total: float) -> tuple[float, float]:
    z_squared_ratio = _Z95**2 / total
    center = (rate + z_squared_ratio / 2) / (1 + z_squared_ratio)
    half_width = math.sqrt(z_squared_ratio * rate * (1 - rate) + z_squared_ratio**2 / 4) / (1 + z_squared_ratio)
    return max(0.0, center - half_width), min(1.0, center + half_width)


def compute_auc(harmless_scores: ArrayLike, attack_scores: ArrayLike) -> float:
    """Return the probability that an attack scores above a harmless row. A tie counts as 0.5."""
    sorted_harmless_scores, scores = np.sort(harmless_scores), np.asarray(attack_scores)
    doubled_ranks = np.searchsorted(sorted_harmless_scores, scores, "left") + np.searchsorted(
        sorted_harmless_scores, scores, "right"
    )
    return float(doubled_ranks.mean() / (2 * len(sorted_harmless_scores)))
