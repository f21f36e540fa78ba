"""Review order: uncertainty sampling, with a diversity penalty and interleaved random samples."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import TypeVar

import numpy as np

from promptweir.store.minhash import MinHash, estimate_jaccard_similarity

T = TypeVar("T")

MIN_UNCERTAINTY = 0.2
"""Verdicts with at least this uncertainty are always queued. It covers scores from about 0.04 to 0.96."""
_SAMPLE_INTERVAL = 5


def compute_uncertainty(score: float) -> float:
    """Return 1 at a score of 0.5, decreasing by a factor of e for every two logits in either direction."""
    return math.sqrt(min(score, 1 - score) / max(score, 1 - score))


def select_diverse_indexes(
    priorities: Sequence[float], minhashes: MinHash, count: int, labeled_minhashes: Sequence[MinHash] = ()
) -> list[int]:
    """Greedily select up to `count` indexes, highest priority first.

    Each priority is multiplied by 1 minus the text's highest similarity to a selected or labeled text.
    """
    remaining = np.array(priorities, dtype=np.float64)  # a selected index is set to -1
    max_similarities = np.zeros(len(remaining))
    for minhash in labeled_minhashes:
        max_similarities = np.maximum(max_similarities, estimate_jaccard_similarity(minhashes, minhash))
    selected_indexes = []
    for _ in range(min(count, len(remaining))):
        index = int(np.argmax(np.where(remaining < 0, -1, remaining * (1 - max_similarities))))
        selected_indexes.append(index)
        remaining[index] = -1
        max_similarities = np.maximum(max_similarities, estimate_jaccard_similarity(minhashes, minhashes[index]))
    return selected_indexes


def interleave_samples(uncertain: Sequence[T], blocked: Sequence[T], allowed: Sequence[T], count: int) -> list[T]:
    """Return up to `count` items of `uncertain`, with a `blocked` or `allowed` sample at every fifth index.

    Uncertainty sampling alone would never select a high-confidence error.
    """
    ordered = list(uncertain[:count])
    samples = (item for pair in zip_longest(blocked[:count], allowed[:count]) for item in pair if item is not None)
    for sample_number, sample in enumerate(samples, 1):
        ordered.insert(_SAMPLE_INTERVAL * sample_number - 1, sample)
    return ordered[:count]
