"""Generate one epoch of training windows."""

import logging
from collections.abc import Callable
from functools import cache

import numpy as np

from training.common.corpus import TrainingRow
from training.screen.data.document_augmentation import DocumentAugmenter
from training.screen.data.labels import label_row
from training.screen.data.prompt_augmentation import PromptAugmenter
from training.screen.data.sampling import TokenIds, TrainingExample
from training.screen.data.windows import WindowSet, cut_windows

logger = logging.getLogger(__name__)


class Augmenter(PromptAugmenter, DocumentAugmenter):
    pass


def generate_epoch(
    rows: list[TrainingRow], encode_text: Callable[[str], TokenIds], augmentation_counts: dict[str, int]
) -> dict[str, WindowSet]:
    """Return the windows by origin, which is an augmentation's name or "rows"."""
    labeled_rows = [label_row(row) for row in rows]
    augmenter = Augmenter(labeled_rows, cache(encode_text))
    examples = {
        "rows": [
            TrainingExample(augmenter.encode_row(labeled), labeled.targets)
            for labeled in labeled_rows
            for _ in range(int(labeled.sampling_rate + augmenter.rng.random()))
        ]
    }
    for name, example_count in augmentation_counts.items():
        examples[name] = [getattr(augmenter, f"generate_{name}")() for _ in range(example_count)]
    window_sets = {}
    for name, group in examples.items():
        windows = (window for example in group for window in cut_windows(example, augmenter.rng))
        window_sets[name] = WindowSet.from_examples(
            [w for w in windows if len(w.ids) and not np.isnan(w.targets).all()]
        )
    logger.info("Generated %d tokens.", sum(len(windows.ids) for windows in window_sets.values()))
    return window_sets
