"""Finds the labels that cause a candidate correction to fail the regression set."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from promptweir.core.messages import Role
from promptweir.learn.lessons import LabeledFeatures
from promptweir.learn.reference_data import ReferenceSlice
from promptweir.screen.models.kernel_correction import (
    KernelCorrection,
    compute_feature_vectors,
    compute_half_squared_norms,
)
from promptweir.screen.window_scores import WindowScorer, WindowScores


def count_regressions_by_label(
    scorer: WindowScorer,
    role: Role,
    features: LabeledFeatures,
    correction: KernelCorrection,
    failed_slices: Iterable[ReferenceSlice],
) -> Counter[str]:
    """Attribute each row that `correction` turns into an error to the label whose kernels move that row the most."""

    def compute_vectors(scores: WindowScores) -> np.ndarray:
        return compute_feature_vectors(scores.embeddings, scores.logits, correction.mean_embedding)

    label_windows = zip(compute_vectors(features.window_scores), features.window_scores.text_indexes, strict=True)
    label_index_by_vector = {vector.tobytes(): int(index) for vector, index in label_windows}
    # -1 marks a support vector from the regularization set.
    label_indexes = np.array([label_index_by_vector.get(vector.tobytes(), -1) for vector in correction.support_vectors])
    is_label, half_norms = label_indexes >= 0, compute_half_squared_norms(correction.support_vectors)
    row_counts: Counter[str] = Counter()
    for item in failed_slices if is_label.any() else ():
        was_blocked = scorer.compute_text_margins(item.window_scores, role) >= 0
        is_blocked = scorer.compute_text_margins(item.window_scores, role, correction) >= 0
        for row_index in np.flatnonzero((was_blocked == item.is_attack) & (is_blocked != item.is_attack)):
            vectors = compute_vectors(item.window_scores.select_texts([int(row_index)]))
            exponents = (
                vectors @ correction.support_vectors.T - half_norms - compute_half_squared_norms(vectors)[:, None]
            )
            offsets = (np.exp(correction.gammas * exponents) * correction.weights).sum(0)  # [support vectors]
            influences = np.bincount(label_indexes[is_label], offsets[is_label]) * (-1 if item.is_attack else 1)
            if influences.max() > 0:
                row_counts[features.labels[int(influences.argmax())].name] += 1
    return row_counts
