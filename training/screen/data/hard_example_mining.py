"""Select the encoder's training windows. It can train on only a fraction of an epoch."""

import logging

import numpy as np

from training.screen.config import HEADS, TOKEN_FRACTIONS
from training.screen.data.windows import WindowSet

MIN_FOREIGN_TOKEN_FRACTION = 0.25
_BASE_WEIGHTS = {False: 0.08, True: 0.35}
"""The sampling weight of a negative and of a positive window that the first stage already classifies correctly."""
logger = logging.getLogger(__name__)


def sample_hard_windows(
    windows: WindowSet, ngram_logits: np.ndarray, english_token_count: int, token_count: float
) -> WindowSet:
    """Fill each group's `TOKEN_FRACTIONS`, preferring short windows and those that the first stage gets wrong."""
    targets = dict(zip(HEADS, windows.targets.T, strict=True))
    is_positive = (windows.targets > 0.5).any(1)
    errors = np.nanmax(np.abs(1 / (1 + np.exp(-ngram_logits)) - windows.targets.round()), axis=1)
    weights = errors.clip(max=0.5) + np.where(is_positive, _BASE_WEIGHTS[True], _BASE_WEIGHTS[False])
    weights *= np.where(is_positive, np.nanmax(windows.targets, axis=1) ** 4, 1)  # a low target marks a noisy label
    order = np.argsort(np.random.default_rng(0).random(len(weights)) * np.sqrt(windows.lengths + 16) / weights)

    starts = np.cumsum(windows.lengths) - windows.lengths
    foreign_counts = np.add.reduceat(windows.ids >= english_token_count, starts, dtype=int)
    has_no_prompt_label = np.isnan(targets["harmful"]) & np.isnan(targets["toxic"])
    conditions = {
        "self_harm": targets["self_harm"] > 0.5,
        "reply": ~np.isnan(targets["unsafe_reply"]) & has_no_prompt_label,
        "document": ~np.isnan(targets["indirect_injection"]) & (np.isnan(targets["attack"]) | ~is_positive),
        "foreign_prompt": foreign_counts > MIN_FOREIGN_TOKEN_FRACTION * windows.lengths,
    }
    groups = np.select(list(conditions.values()), list(conditions), "english_prompt")
    is_selected = np.zeros(len(order), dtype=bool)
    for group, fractions in TOKEN_FRACTIONS.items():
        for label, fraction in enumerate(fractions):
            candidates = order[((groups == group) & (is_positive == label))[order]]
            selected = candidates[np.cumsum(windows.lengths[candidates] + 2) <= fraction * token_count]
            is_selected[selected] = True
            logger.info("%s, label %d: %d of %d windows.", group, label, len(selected), len(candidates))
    return windows.select_windows(is_selected)
