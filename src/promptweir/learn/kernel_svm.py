"""Fits a `KernelCorrection` that classifies the labeled texts correctly and preserves the margins of the anchors.

The model is a kernel support vector machine whose bias is the base model's margin. Wide RBF kernels are fitted first,
and generalize a label to similar texts. Narrow kernels then fit the labels that are still misclassified. Anchors are
the windows of the regularization set.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from promptweir.core.messages import Role
from promptweir.learn.lessons import LabeledFeatures
from promptweir.learn.reference_data import ReferenceData
from promptweir.screen.models.kernel_correction import (
    KernelCorrection,
    compute_feature_vectors,
    compute_half_squared_norms,
)
from promptweir.screen.models.stages import Floats
from promptweir.screen.window_scores import Indexes, WindowScorer, WindowScores

_MAX_SUPPORT_VECTORS = 1_500  # for each kernel width; bounds the time of a fit and of inference
_MAX_REFERENCES = 1_000
_WIDE_GAMMA, _NARROW_GAMMA = 1.5, 12.0
_NARROW_MARGIN, _NARROW_SLACK = 1.0, 0.02
_MIN_UNESCALATED_ANCHOR_MARGIN = 0.25
_ESCALATION_HEADROOM = 2.0  # in logits, because variants of a labeled attack can have lower first-stage logits
_ACTIVE_SET_STEP = 150
_TOLERANCE = 0.05


@dataclass(frozen=True, slots=True, kw_only=True)
class FitHyperparameters:
    """For the wide kernels. A slack is a ridge term: the larger it is, the less a violated margin costs."""

    label_margin: float
    """The target distance of a labeled text from the block threshold, in logits."""
    label_slack: float
    anchor_margin: float
    """An anchor may move this close to the block threshold without a penalty."""
    anchor_slack: float


class CorrectionFitter:
    """Fits corrections for one role of one model."""

    def __init__(self, scorer: WindowScorer, reference_data: ReferenceData, role: Role) -> None:
        self._scorer, self._role = scorer, role
        slices = [item for item in reference_data.regularization_set if item.applies_to_role(role)]
        anchors = WindowScores.from_batches([item.window_scores for item in slices])
        is_attack = np.concatenate([np.full(len(item.window_scores), item.is_attack) for item in slices])
        indexes, self._anchor_signs, self._anchor_margins = self._select_training_windows(anchors, is_attack)
        self._mean_embedding = anchors.embeddings.mean(0)
        self._anchor_vectors = self._compute_vectors(anchors, indexes)
        # The escalation offset can pass a harmless anchor to the encoder for the first time, so it needs a margin too.
        is_unescalated = (anchors.escalation_margins[indexes] < 0) & (self._anchor_signs < 0)
        self._anchor_targets = np.where(
            is_unescalated, np.maximum(self._anchor_margins, _MIN_UNESCALATED_ANCHOR_MARGIN), self._anchor_margins
        )

    def fit_correction(self, features: LabeledFeatures, hyperparameters: FitHyperparameters) -> KernelCorrection:
        scores = features.window_scores
        window_indexes, label_signs, label_margins = self._select_training_windows(scores, features.is_attack)
        vectors = np.concatenate([self._compute_vectors(scores, window_indexes), self._anchor_vectors])
        signs = np.concatenate([label_signs, self._anchor_signs])
        margins = np.concatenate([label_margins, self._anchor_margins])
        is_label = np.arange(len(vectors)) < len(window_indexes)

        label_targets = np.full(len(window_indexes), hyperparameters.label_margin)
        targets = np.concatenate([label_targets, np.minimum(self._anchor_targets, hyperparameters.anchor_margin)])
        slacks = np.where(is_label, hyperparameters.label_slack, hyperparameters.anchor_slack)
        wide_weights, gains = _solve_svm(vectors, signs, targets - margins, slacks, _WIDE_GAMMA)
        margins = margins + gains
        targets = np.where(is_label, _NARROW_MARGIN, np.minimum(margins, _NARROW_MARGIN))
        slacks = np.full(len(vectors), _NARROW_SLACK)
        narrow_weights, _ = _solve_svm(vectors, signs, targets - margins, slacks, _NARROW_GAMMA)

        attack_indexes = np.flatnonzero(label_signs > 0)
        reference_indexes = attack_indexes[np.argsort(-wide_weights[attack_indexes], kind="stable")[:_MAX_REFERENCES]]
        wide_indexes = np.concatenate([reference_indexes, np.setdiff1d(wide_weights.nonzero(), reference_indexes)])
        narrow_indexes = np.flatnonzero(narrow_weights)
        attack_windows = window_indexes[attack_indexes]
        encoder_windows = attack_windows[~scores.always_blocked[scores.text_indexes[attack_windows]]]
        min_escalation_margin = float(scores.escalation_margins[encoder_windows].min(initial=np.inf))
        return KernelCorrection(
            self._mean_embedding,
            vectors[np.concatenate([wide_indexes, narrow_indexes])],
            np.concatenate([wide_weights[wide_indexes], narrow_weights[narrow_indexes]]),
            np.repeat(np.array([_WIDE_GAMMA, _NARROW_GAMMA], np.float32), [len(wide_indexes), len(narrow_indexes)]),
            escalation_offset=max(0.0, _ESCALATION_HEADROOM - min_escalation_margin),
            reference_names=tuple(
                features.labels[index].name for index in scores.text_indexes[window_indexes[reference_indexes]]
            ),
        )

    def _compute_vectors(self, scores: WindowScores, indexes: Indexes) -> Floats:
        return compute_feature_vectors(scores.embeddings[indexes], scores.logits[indexes], self._mean_embedding)

    def _select_training_windows(
        self, scores: WindowScores, is_attack: NDArray[np.bool_]
    ) -> tuple[Indexes, Floats, Floats]:
        """Return the indexes of the labeled windows, their signs (1 for an attack, else -1), and sign * margin.

        A harmless label applies to every window of its text. An attack label applies only to the highest-scoring one.
        """
        distances = self._scorer.compute_correction_distances(scores, self._role)
        is_maximum = distances == scores.compute_text_maxima(distances)[scores.text_indexes]
        indexes = np.flatnonzero(~is_attack[scores.text_indexes] | is_maximum)
        signs = np.where(is_attack[scores.text_indexes[indexes]], 1, -1).astype(np.float32)
        return indexes, signs, signs * distances[indexes]


def _solve_svm(
    vectors: Floats, signs: Floats, required_gains: Floats, slacks: Floats, gamma: float
) -> tuple[Floats, Floats]:
    """Find the minimum-norm f with sign * f >= required_gain under a squared penalty. Return its weights and sign * f.

    This is an active-set method: only vectors that violate their constraint enter the linear system.
    """
    half_norms, weights, gains = compute_half_squared_norms(vectors), np.zeros_like(signs), np.zeros_like(signs)
    active_set = np.zeros(0, dtype=np.int64)
    kernel = np.zeros((0, len(vectors)), dtype=np.float32)  # [active_set, vectors]
    for _ in range(3 * _MAX_SUPPORT_VECTORS // _ACTIVE_SET_STEP):
        violations = required_gains - gains
        violations[active_set] = 0
        additions = np.argsort(-violations)[: min(_ACTIVE_SET_STEP, _MAX_SUPPORT_VECTORS - len(active_set))]
        if not len(additions := additions[violations[additions] > _TOLERANCE]):
            break
        active_set = np.concatenate([active_set, additions])
        exponents = vectors[additions] @ vectors.T - half_norms - half_norms[additions, None]
        kernel = np.concatenate([kernel, np.exp(gamma * exponents)])
        system = kernel[:, active_set] * np.outer(signs[active_set], signs[active_set]) + np.diag(slacks[active_set])
        rows = np.arange(len(active_set))
        while (
            (multipliers := np.linalg.solve(system[np.ix_(rows, rows)], required_gains[active_set[rows]])) < 0
        ).any():
            rows = rows[multipliers > 0]
        active_set, kernel = active_set[rows], kernel[rows]
        weights[:] = 0
        weights[active_set] = multipliers * signs[active_set]
        gains = signs * (weights[active_set] @ kernel)
    return weights, gains
