"""The second paper's grid search (III-F): feature weights in steps of 0.1, and a threshold for each category."""

from collections.abc import Mapping, Sequence
from itertools import combinations_with_replacement

import numpy as np

from promptweir.core.errors import DataError
from promptweir.core.verdict import Category
from promptweir.screen.category_features import FEATURES, CategoryModel, CategoryWeights

_WEIGHT_STEPS = 10
_THRESHOLD_STEPS = 20  # 0.05, 0.10 and so on up to 1
_MAX_CHUNK_CELLS = 4_000_000  # weightings x rows in memory at once


def search_weights(features: Sequence[Mapping[str, float]], categories: Sequence[Category | None]) -> CategoryModel:
    """For each category, find the weights and threshold that best separate its rows. A None category is harmless.

    Weights sum to 1, as every row of Table IV does. Accuracy is balanced, or a rare category would be best left
    unscored. A tie goes to the weighting with fewest features.
    """
    present_categories = [category for category in Category if category in categories]
    if not present_categories or len(set(categories)) < 2:
        raise DataError(
            "Fitting needs rows of at least one attack category, and rows of another category or harmless rows."
        )
    feature_matrix = np.array([[row[feature] for feature in FEATURES] for row in features])
    combinations = combinations_with_replacement(range(len(FEATURES)), _WEIGHT_STEPS)
    grid = (
        np.array(
            sorted(
                (np.bincount(combination, minlength=len(FEATURES)) for combination in combinations),
                key=np.count_nonzero,
            )
        )
        / _WEIGHT_STEPS
    )

    is_member = np.array([[row_category is category for row_category in categories] for category in present_categories])
    row_weights = np.where(is_member, 1 / is_member.sum(1, keepdims=True), -1 / (~is_member).sum(1, keepdims=True))
    gains = np.empty((len(present_categories), len(grid), _THRESHOLD_STEPS))  # detection rate minus false-positive rate
    chunk_size = max(1, _MAX_CHUNK_CELLS // len(feature_matrix))
    for start in range(0, len(grid), chunk_size):
        threshold_indexes = np.clip(
            (grid[start : start + chunk_size] @ feature_matrix.T * _THRESHOLD_STEPS + 1e-9).astype(int),
            0,
            _THRESHOLD_STEPS,
        )
        bin_indexes = (threshold_indexes + (_THRESHOLD_STEPS + 1) * np.arange(len(threshold_indexes))[:, None]).ravel()
        for gain, category_row_weights in zip(gains, row_weights, strict=True):
            totals = np.bincount(
                bin_indexes,
                np.tile(category_row_weights, len(threshold_indexes)),
                len(threshold_indexes) * (_THRESHOLD_STEPS + 1),
            )
            gain[start : start + chunk_size] = totals.reshape(len(threshold_indexes), -1)[:, :0:-1].cumsum(1)[:, ::-1]

    fitted_weights = {}
    for category, gain in zip(present_categories, gains.round(9), strict=True):
        best_index = int(gain.max(1).argmax())
        tied_indexes = np.flatnonzero(gain[best_index] == gain[best_index].max())
        fitted_weights[category] = CategoryWeights(
            weights={
                feature: weight for feature, weight in zip(FEATURES, grid[best_index].tolist(), strict=True) if weight
            },
            threshold=(int(tied_indexes[len(tied_indexes) // 2]) + 1) / _THRESHOLD_STEPS,
        )
    return CategoryModel(categories=fitted_weights)
