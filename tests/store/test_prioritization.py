import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptweir.store.minhash import compute_minhash
from promptweir.store.prioritization import compute_uncertainty, interleave_samples, select_diverse_indexes
from tests.store.factories import generate_random_text


def test_uncertainty_is_maximal_at_block_threshold():
    assert [compute_uncertainty(score) for score in (0, 0.2, 0.5, 0.8, 1)] == pytest.approx([0, 0.5, 1, 0.5, 0])


@given(st.lists(st.tuples(st.text(st.characters()), st.floats(0, 1)), min_size=1, max_size=8), st.integers(0, 10))
def test_selection_returns_requested_count_of_distinct_indexes(candidates, count):
    minhashes = np.array([compute_minhash(text) for text, _ in candidates])
    indexes = select_diverse_indexes([priority for _, priority in candidates], minhashes, count)
    assert len(set(indexes)) == len(indexes) == min(count, len(candidates))


def test_similarity_to_labeled_text_lowers_rank():
    minhashes = np.array([compute_minhash(generate_random_text(seed, 30)) for seed in (1, 2)])
    labeled_minhashes = [compute_minhash(generate_random_text(1, 25))]
    assert select_diverse_indexes([1, 0.5], minhashes, 2, labeled_minhashes) == [1, 0]


def test_samples_are_appended_when_uncertain_items_are_exhausted():
    assert interleave_samples([0], [1, 3], [2], 10) == [0, 1, 2, 3]
