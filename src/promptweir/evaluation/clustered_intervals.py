"""Confidence intervals for observations that are correlated within clusters, such as cases from one template."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

from promptweir.evaluation.metrics import Rate, compute_wilson_interval

_Z = NormalDist().inv_cdf(0.975)


def compute_clustered_rate(observations: Iterable[tuple[str, bool]]) -> Rate:
    """Return the rate of (cluster, hit) pairs, with a Wilson interval at the effective sample size."""
    sizes: Counter[str] = Counter()
    hits: Counter[str] = Counter()
    for cluster, hit in observations:
        sizes[cluster] += 1
        hits[cluster] += hit
    if not (total := sizes.total()):
        return Rate.from_counts(0, 0)
    rate = hits.total() / total
    # The lower bound assumes full correlation in each cluster, and applies when the rate is 0 or 1.
    effective_size = total**2 / sum(size**2 for size in sizes.values())
    if 0 < rate < 1 and (degrees_of_freedom := len(sizes) - 1):
        variance = (
            sum((hits[t] - rate * size) ** 2 for t, size in sizes.items()) * len(sizes) / degrees_of_freedom / total**2
        )
        measured_size = min(total, rate * (1 - rate) / variance) if variance else total
        effective_size = max(effective_size, measured_size * (_Z / _approximate_t_quantile(degrees_of_freedom)) ** 2)
    return Rate(hits.total(), total, rate, compute_wilson_interval(rate, effective_size))


def _approximate_t_quantile(degrees_of_freedom: int) -> float:
    """Student's t at 97.5%, by its Cornish-Fisher series."""
    return (
        _Z + (_Z**3 + _Z) / (4 * degrees_of_freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * degrees_of_freedom**2)
    )


@dataclass(frozen=True, slots=True)
class PairedRateChange:
    """The change in a rate between two measurements of the same cases."""

    cases: int
    before: float
    after: float
    interval: tuple[float, float]
    """The 95% interval of `after - before`."""

    @property
    def is_significant(self) -> bool:
        return self.interval[0] > 0 or self.interval[1] < 0

    def __str__(self) -> str:
        low, high = self.interval
        return f"{100 * (self.after - self.before):+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def compute_paired_change(pairs: Sequence[tuple[str, bool, bool]]) -> PairedRateChange | None:
    """Return the change in (cluster, before, after) triples, combining the intervals of increases and decreases."""
    increases = compute_clustered_rate((cluster, after and not before) for cluster, before, after in pairs)
    decreases = compute_clustered_rate((cluster, before and not after) for cluster, before, after in pairs)
    if increases.rate is None or decreases.rate is None or increases.interval is None or decreases.interval is None:
        return None
    # A case cannot both increase and decrease, so the two rates are negatively correlated.
    product = increases.rate * decreases.rate
    correlation = math.sqrt(product / ((1 - increases.rate) * (1 - decreases.rate))) if product else 0.0

    def combine_margins(first_margin: float, second_margin: float) -> float:
        return math.sqrt(first_margin**2 + second_margin**2 + 2 * correlation * first_margin * second_margin)

    change = increases.rate - decreases.rate
    low = change - combine_margins(increases.rate - increases.interval[0], decreases.interval[1] - decreases.rate)
    high = change + combine_margins(increases.interval[1] - increases.rate, decreases.rate - decreases.interval[0])
    before = sum(hit_before for _, hit_before, _ in pairs) / len(pairs)
    after = sum(hit_after for _, _, hit_after in pairs) / len(pairs)
    return PairedRateChange(len(pairs), before, after, (max(-1.0, low), min(1.0, high)))
