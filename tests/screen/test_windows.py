import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptweir.screen.models.windows import WindowLayout
from promptweir.screen.normalize import NormalizedText

LAYOUT = WindowLayout(stride=16, window_tokens=128, single_window_tokens=176)
layouts = st.sampled_from([LAYOUT, WindowLayout(stride=24, window_tokens=240, single_window_tokens=256)])


@given(layouts, st.integers(1, 3000))
def test_spans_cover_every_token(layout, token_count):
    last_span_start = (layout.count_spans(token_count) - 1) * layout.stride
    assert last_span_start < token_count <= last_span_start + layout.span_tokens


@given(layouts, st.integers(1, 3000), st.integers(0, 2**32), st.floats(-2, 2))
def test_each_escalated_span_is_contained_in_a_window(layout, token_count, seed, mean_margin):
    margins = np.random.default_rng(seed).normal(mean_margin, size=layout.count_spans(token_count))
    windows = list(layout.select_windows(margins, token_count))
    assert all(0 <= start < end <= min(token_count, start + layout.single_window_tokens) for start, end, _ in windows)
    assert sum(window.end - window.start for window in windows) <= 3 * token_count
    for span_start in np.flatnonzero(margins >= 0) * layout.stride:
        span_end = min(span_start + layout.span_tokens, token_count)
        assert any(window.start <= span_start and span_end <= window.end for window in windows)


@given(layouts, st.integers(1, 3000), st.integers(0, 2**32))
def test_lower_min_margin_only_appends_windows(layout, token_count, seed):
    margins = np.random.default_rng(seed).normal(size=layout.count_spans(token_count))
    all_windows = layout.select_windows(margins, token_count, -np.inf)
    expected_windows = [window for window in all_windows if window.escalation_margin >= 0]
    assert list(layout.select_windows(margins, token_count)) == expected_windows


def test_first_window_is_centered_on_the_highest_margin():
    margins = np.zeros(LAYOUT.count_spans(2000))
    margins[60] = 5
    window = next(LAYOUT.select_windows(margins, 2000))
    assert (window.start + window.end) // 2 == 60 * LAYOUT.stride + LAYOUT.span_tokens // 2


def test_nan_margin_is_escalated():
    assert [window[:2] for window in LAYOUT.select_windows(np.array([np.nan]), 10)] == [(0, 10)]


@pytest.mark.parametrize("token_count", [1, 16, 17, 32, 33, 4096, 4097, 4112, 4113, 9000])
def test_first_stage_scores_every_span(guard, token_count):
    filler_id, alarming_id = guard.model.tokenizer.tokenize_text(NormalizedText("the bomb")).ids
    ids = np.full(token_count, filler_id)
    baseline_logits = guard.model.score_spans(ids)
    ids[-1] = alarming_id
    assert len(baseline_logits) == guard.model.window_layout.count_spans(token_count)
    assert (guard.model.score_spans(ids)[-1] != baseline_logits[-1]).any()
