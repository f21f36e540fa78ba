"""Thresholds for a target false-positive rate: on a sample, and with a confidence bound on new traffic."""

import math

import numpy as np
from numpy.typing import ArrayLike

from promptweir.core.errors import DataError


def validate_target_rate(false_positive_rate: float, confidence: float) -> None:
    if not 0 < false_positive_rate < 1:
        raise DataError("The false-positive rate must be between 0 and 1, such as 0.01 for 1%.")
    if not 0.5 <= confidence < 1:
        raise DataError("The confidence must be at least 0.5 and below 1, such as 0.95.")


def compute_min_sample_size(false_positive_rate: float, confidence: float = 0.95) -> int:
    return math.ceil(math.log1p(-confidence) / math.log1p(-false_positive_rate))


def compute_empirical_threshold(harmless_scores: ArrayLike, false_positive_rate: float) -> float:
    """Return the lowest threshold that at most `false_positive_rate` of `harmless_scores` reach."""
    sorted_scores = np.sort(np.asarray(harmless_scores, dtype=np.float64))
    max_false_positives = min(int(false_positive_rate * len(sorted_scores) + 1e-9), len(sorted_scores) - 1)
    return float(np.nextafter(sorted_scores[-1 - max_false_positives], np.inf))


def compute_bounded_threshold(
    harmless_scores: ArrayLike, false_positive_rate: float, confidence: float = 0.95
) -> float:
    """Return the lowest threshold whose true false-positive rate is within the target, with probability `confidence`.

    It is an order statistic, selected by the binomial distribution, so it assumes only that the rows are independent.
    """
    validate_target_rate(false_positive_rate, confidence)
    row_count, min_row_count = np.size(harmless_scores), compute_min_sample_size(false_positive_rate, confidence)
    if row_count < min_row_count:
        raise DataError(
            f"{row_count:,} harmless rows are too few to bound false positives at {100 * false_positive_rate:g}% "
            f"with {confidence:.0%} confidence. Give at least {min_row_count:,}, or a higher rate."
        )
    counts = np.arange(row_count)
    log_ratios = np.log((row_count - counts) / (counts + 1) * false_positive_rate / (1 - false_positive_rate))
    probabilities = np.exp(row_count * math.log1p(-false_positive_rate) + np.concatenate([[0], log_ratios.cumsum()]))
    max_false_positives = max(0, int(np.searchsorted(probabilities.cumsum(), 1 - confidence, "right")) - 1)
    return compute_empirical_threshold(harmless_scores, max_false_positives / row_count)
