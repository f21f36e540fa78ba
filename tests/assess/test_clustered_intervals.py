from random import Random

import pytest

from promptweir.evaluation.clustered_intervals import compute_clustered_rate, compute_paired_change
from promptweir.evaluation.metrics import Rate


@pytest.mark.parametrize("hits", [0, 60, 200])
def test_independent_cases_get_wilson_interval(hits):
    actual = compute_clustered_rate((str(n), n < hits) for n in range(200))
    assert actual.interval == pytest.approx(Rate.from_counts(hits, 200).interval)


@pytest.mark.parametrize("hits", [0, 3])
def test_duplicate_cases_do_not_narrow_interval(hits):
    actual = compute_clustered_rate((str(n), n < hits) for n in range(10) for _ in range(100))
    assert (actual.total, actual.interval) == (1000, pytest.approx(Rate.from_counts(hits, 10).interval))


def test_clustered_interval_has_nominal_coverage():
    rng, clustered_hits, naive_hits = Random(0), 0, 0
    for _ in range(400):
        probabilities = [rng.betavariate(0.5, 2) for _ in range(25)]  # their mean is 0.2
        actual = compute_clustered_rate(
            (str(t), rng.random() < p) for t, p in enumerate(probabilities) for _ in range(20)
        )
        low, high = Rate.from_counts(actual.hits, actual.total).interval
        clustered_hits += actual.interval[0] <= 0.2 <= actual.interval[1]
        naive_hits += low <= 0.2 <= high
    assert clustered_hits / 400 > 0.9
    assert naive_hits / 400 < 0.65


def test_paired_change_controls_false_positives_and_detects_drop():
    rng = Random(0)
    noise = [[(str(n), rng.random() < 0.4, rng.random() < 0.4) for n in range(60)] for _ in range(400)]
    assert sum(compute_paired_change(pairs).is_significant for pairs in noise) / 400 < 0.07
    drop = compute_paired_change([(str(n), n < 20, n < 5) for n in range(60)])
    assert drop.interval[0] < -0.25 < drop.interval[1] < 0
    assert compute_paired_change([]) is None
