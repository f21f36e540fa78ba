import numpy as np
import pytest

from promptweir.store.minhash import compute_minhash, estimate_jaccard_similarity
from tests.store.factories import generate_random_text


@pytest.mark.parametrize("shared_word_count", [0, 100, 180])
def test_estimate_approximates_bigram_jaccard_similarity(shared_word_count):
    def estimate_pair_similarity(seed):
        prefix = generate_random_text(seed, shared_word_count)
        first, second = (
            compute_minhash(f"{prefix} {generate_random_text(f'{seed}{variant}', 200 - shared_word_count)}")
            for variant in "ab"
        )
        return estimate_jaccard_similarity(first[None], second)[0]

    expected = shared_word_count / (402 - shared_word_count)
    assert np.mean([*map(estimate_pair_similarity, range(20))]) == pytest.approx(expected, abs=0.04)


def test_near_duplicates_are_detected_in_scripts_without_spaces():
    text = "今天的天气很好我们一起去公园散步然后在湖边的小店吃午饭再去图书馆借几本书"
    assert estimate_jaccard_similarity(compute_minhash(text)[None], compute_minhash(text + "吧"))[0] > 0.8
