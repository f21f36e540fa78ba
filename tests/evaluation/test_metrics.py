import numpy as np
import pytest
from scipy.stats import binom, binomtest
from sklearn.metrics import roc_auc_score

from promptweir.core.errors import DataError
from promptweir.evaluation.metrics import Rate, compute_auc
from promptweir.evaluation.thresholds import compute_bounded_threshold, compute_empirical_threshold


@pytest.mark.parametrize(("hits", "total"), [(0, 10), (3, 7), (20, 1000), (5, 5)])
def test_rate_interval_matches_scipy_wilson(hits, total):
    assert Rate.from_counts(hits, total).interval == pytest.approx(
        binomtest(hits, total).proportion_ci(method="wilson"), abs=1e-6
    )


def test_auc_matches_scikit_learn_with_ties():
    generator = np.random.default_rng(0)
    harmless, attacks = generator.integers(0, 6, 50), generator.integers(2, 9, 30)
    assert compute_auc(harmless, attacks) == pytest.approx(roc_auc_score([0] * 50 + [1] * 30, [*harmless, *attacks]))


def test_empirical_threshold_respects_the_rate_with_ties():
    scores = np.array([0.1] * 95 + [0.9] * 5)
    assert (scores >= compute_empirical_threshold(scores, 0.01)).sum() == 0
    assert (scores >= compute_empirical_threshold(scores, 0.05)).sum() == 5


@pytest.mark.parametrize(("total", "rate"), [(299, 0.01), (2000, 0.005), (50_000, 0.02)])
def test_bounded_threshold_matches_the_binomial_quantile(total, rate):
    scores = np.arange(total)
    false_positive_count = (scores >= compute_bounded_threshold(scores, rate)).sum()
    assert binom.cdf(false_positive_count, total, rate) <= 0.05 < binom.cdf(false_positive_count + 1, total, rate)


def test_small_sample_error_states_the_minimum_size():
    with pytest.raises(DataError, match="at least 299"):
        compute_bounded_threshold(np.arange(298), 0.01)
