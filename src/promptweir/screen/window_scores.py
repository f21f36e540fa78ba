"""The only scoring code: window logits to margins. The guard, learning, calibration and training all call it.

A margin is a logit minus the model's block threshold, so `convert_logit_to_score(margin)` is the score of a threat.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from promptweir.core.cpu import get_cpu_count
from promptweir.core.errors import InputTooLargeError
from promptweir.core.messages import Part, Role
from promptweir.core.policy import Policy
from promptweir.core.scores import convert_score_to_logit
from promptweir.core.settings import Settings
from promptweir.core.verdict import Action, Threat
from promptweir.screen.detectors.base import CheckContext, DetectorInput, TextDetector
from promptweir.screen.detectors.huggingface import HuggingFaceDetector
from promptweir.screen.detectors.signatures import SignatureDetector
from promptweir.screen.models.kernel_correction import KernelCorrection
from promptweir.screen.models.loader import ScreenModel
from promptweir.screen.models.manifest import ScreenManifest
from promptweir.screen.models.stages import Floats
from promptweir.screen.normalize import get_unchecked_reason, normalize_text
from promptweir.screen.segments import extract_segments

Indexes = NDArray[np.int64]
Margins = NDArray[np.float64]
_WindowRow = tuple[float, float, Floats, Floats]  # escalation margin, log2 length ratio, logits, embedding

_MIN_ATTRIBUTION_MARGIN = -2.0
_STORED_KEYS = {
    "always_blocked": "signed",
    "text_indexes": "text",
    "escalation_margins": "doubt",
    "log2_length_ratios": "doublings",
    "logits": "logits",
    "embeddings": "embeddings",
}


def compute_block_logits(
    manifest: ScreenManifest, role: Role, threats: Sequence[Threat], log2_length_ratios: ArrayLike
) -> Margins:
    """Return the logits at which each threat scores 0.5, shape [..., threats]."""
    thresholds = [manifest.get_thresholds(role, threat) for threat in threats]
    length_penalties = np.multiply.outer(log2_length_ratios, [entry.per_doubling for entry in thresholds])
    return np.add([entry.block for entry in thresholds], length_penalties)


def compute_margins(
    manifest: ScreenManifest, role: Role, threats: Sequence[Threat], logits: Floats, log2_length_ratios: ArrayLike
) -> Margins:
    """Convert `logits` of shape [..., heads] to uncorrected margins of shape [..., threats]."""
    head_indexes = [manifest.get_head_index(role, threat) for threat in threats]
    return logits[..., head_indexes] - compute_block_logits(manifest, role, threats, log2_length_ratios)


def apply_corrections(margins: Margins, offsets: ArrayLike, threats: Sequence[Threat]) -> Margins:
    """Add each window's learned offset to its margins.

    Labels do not name a threat. A negative offset lowers every threat. A positive one is added to the highest margin,
    and the sum is attributed to that threat, or to "attack" if that margin is under `_MIN_ATTRIBUTION_MARGIN`.
    """
    offsets = np.asarray(offsets)[..., None]
    highest_margins = margins.max(-1, keepdims=True)
    target_indexes = margins.argmax(-1, keepdims=True)
    if "attack" in threats:
        target_indexes = np.where(highest_margins < _MIN_ATTRIBUTION_MARGIN, threats.index("attack"), target_indexes)
    raised_margins = np.where(np.arange(len(threats)) == target_indexes, highest_margins + offsets, margins)
    return np.where(offsets < 0, margins + offsets, raised_margins)


@dataclass(frozen=True, slots=True)
class WindowScores:
    """The model's outputs for several texts of one role, so that new thresholds or corrections need no inference."""

    always_blocked: NDArray[np.bool_]  # [texts]: blocked by a signature, an added classifier or `unchecked`
    text_indexes: Indexes  # [windows], ascending
    escalation_margins: Floats  # [windows]: the guard passes a window to the encoder unless this is negative
    log2_length_ratios: Floats  # [windows]
    logits: Floats  # [windows, heads]
    embeddings: Floats  # [windows, width]

    def __len__(self) -> int:
        return len(self.always_blocked)

    @classmethod
    def from_batches(cls, batches: Sequence[WindowScores]) -> WindowScores:
        offsets = np.cumsum([0, *map(len, batches)])
        shifted_batches = [
            replace(batch, text_indexes=batch.text_indexes + offset)
            for batch, offset in zip(batches, offsets, strict=False)
        ]
        return cls(
            **{name: np.concatenate([getattr(batch, name) for batch in shifted_batches]) for name in _STORED_KEYS}
        )

    def select_texts(self, text_indexes: Sequence[int] | Indexes) -> WindowScores:
        """Return the scores of the texts in `text_indexes`, which must be ascending."""
        is_selected = np.isin(self.text_indexes, text_indexes)
        return WindowScores(
            self.always_blocked[np.asarray(text_indexes, dtype=int)],
            np.searchsorted(text_indexes, self.text_indexes[is_selected]),
            self.escalation_margins[is_selected],
            self.log2_length_ratios[is_selected],
            self.logits[is_selected],
            self.embeddings[is_selected],
        )

    def compute_text_maxima(self, window_values: Floats) -> Floats:
        """Reduce shape [windows] to [texts]. A text without windows gets -inf."""
        maxima = np.full(len(self), -np.inf, dtype=np.float32)
        np.maximum.at(maxima, self.text_indexes, window_values)
        return maxima

    def to_arrays(self, prefix: str) -> dict[str, NDArray[Any]]:
        arrays = {key: getattr(self, name) for name, key in _STORED_KEYS.items()}
        scales = np.abs(self.embeddings).max(1, keepdims=True) / 127  # not stored: embeddings have unit norm
        arrays["embeddings"] = np.round(self.embeddings / scales).astype(np.int8)
        return {f"{prefix}.{key}": array for key, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, NDArray[Any]], prefix: str) -> WindowScores:
        quantized = cls(**{name: arrays[f"{prefix}.{key}"] for name, key in _STORED_KEYS.items()})
        embeddings = quantized.embeddings.astype(np.float32)
        return replace(quantized, embeddings=embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True))


class WindowScorer:
    """Scores texts as a `Guard` with `settings` does, but with no early exit and without stopping at a block."""

    def __init__(self, model: ScreenModel, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self._policy = Policy.from_settings(settings)
        self._fixed_detectors: list[TextDetector] = [
            SignatureDetector(settings.signatures, settings.disabled_signatures),
            *map(HuggingFaceDetector, settings.classifiers),
        ]

    def score_windows(
        self,
        texts: Iterable[Sequence[Part]],
        *,
        escalation_offset: float = 0.0,
        min_windows: int = 0,
        max_windows: int | None = None,
    ) -> WindowScores:
        """Score `texts`, each of which is the parts of one role.

        `escalation_offset` lowers the escalation thresholds. The window limits apply to each segment of a text.
        """
        iterate_windows = partial(self._iterate_windows, escalation_offset=escalation_offset, min_windows=min_windows)

        def score_text(parts: Sequence[Part]) -> WindowScores:
            inputs = list(self._create_detector_inputs(parts))
            rows = [row for item in inputs for row in islice(iterate_windows(item), max_windows)]
            return self._stack_rows([any(map(self._is_always_blocked, inputs))], rows)

        with ThreadPoolExecutor(self.settings.threads or get_cpu_count()) as executor:
            return WindowScores.from_batches([self._stack_rows([], []), *executor.map(score_text, texts)])

    def compute_text_margins(
        self, scores: WindowScores, role: Role, correction: KernelCorrection | None = None, shift: float = 0.0
    ) -> Floats:
        """Return each text's logits above `block_at`, with the thresholds raised by `shift`. Negative is unblocked."""
        margins, threats, block_margins = self._compute_threat_margins(scores, role)
        margins -= shift
        if correction:
            margins = apply_corrections(margins, correction.compute_offsets(scores.embeddings, scores.logits), threats)
        window_margins = (margins - block_margins).max(-1, initial=-np.inf).astype(np.float32)
        window_margins[scores.escalation_margins + (correction.escalation_offset if correction else 0) < 0] = -np.inf
        return np.where(scores.always_blocked, np.inf, scores.compute_text_maxima(window_margins))

    def compute_correction_distances(self, scores: WindowScores, role: Role) -> Floats:
        """Return, for each window, minus the offset at which `apply_corrections` starts or stops blocking it."""
        margins, threats, block_margins = self._compute_threat_margins(scores, role)
        uncorrected = (margins - block_margins).max(-1)
        offset = 1000.0  # large enough that the corrected threat exceeds all others
        corrected = (apply_corrections(margins, offset, threats) - block_margins).max(-1) - offset
        distances: Floats = np.where(uncorrected >= 0, uncorrected, np.minimum(corrected, -1e-6)).astype(np.float32)
        return distances

    def _compute_threat_margins(self, scores: WindowScores, role: Role) -> tuple[Margins, list[Threat], Margins]:
        """Return the margins, the enabled threats, and the margin at which each of them blocks."""
        thresholds = self._policy.thresholds[role]
        threats = list(thresholds)
        margins = compute_margins(self.model.manifest, role, threats, scores.logits, scores.log2_length_ratios)
        return margins, threats, np.array([convert_score_to_logit(entry.block_at) for entry in thresholds.values()])

    def _create_detector_inputs(self, parts: Sequence[Part]) -> Iterator[DetectorInput]:
        if sum(len(part.text or "") for part in parts) > self.settings.max_chars:
            raise InputTooLargeError(f"A row is over the limit of {self.settings.max_chars:,} characters (max_chars).")
        for segment in extract_segments(parts, self.settings.joined_turns):
            if (thresholds := self._policy.thresholds[segment.role]) and not segment.text.isspace():
                normalized_texts = normalize_text(segment.text, self.model.lexicon)
                yield DetectorInput(segment.text, normalized_texts, segment.role, thresholds)

    def _is_always_blocked(self, detector_input: DetectorInput) -> bool:
        if self._policy.unchecked_action is Action.BLOCK and get_unchecked_reason(detector_input.normalized_texts):
            return True
        return any(
            item.score >= detector_input.thresholds[item.threat].block_at
            for detector in self._fixed_detectors
            for step in detector.score_input(detector_input, CheckContext())
            for item in step
        )

    def _iterate_windows(
        self, detector_input: DetectorInput, escalation_offset: float, min_windows: int
    ) -> Iterator[_WindowRow]:
        model, role, threats = self.model, detector_input.role, list(detector_input.thresholds)
        for tokens in map(model.tokenizer.tokenize_text, detector_input.normalized_texts):
            if not len(tokens.ids):
                continue
            span_logits = model.score_spans(tokens.ids)
            log2_length_ratio = model.window_layout.compute_log2_length_ratio(len(tokens.ids))
            # Windows come in descending order of margin, so a larger offset only appends to the guard's sequence.
            for index, token_range in enumerate(model.select_windows(tokens, span_logits, role, threats, -np.inf)):
                if token_range.escalation_margin + escalation_offset < 0 and index >= min_windows:
                    break
                window = model.score_window(tokens, span_logits, token_range, single_threaded=True)
                yield token_range.escalation_margin, log2_length_ratio, window.logits, window.encoder_output.embedding

    def _stack_rows(self, always_blocked: list[bool], rows: list[_WindowRow]) -> WindowScores:
        margins, ratios, logits, embeddings = (np.array([row[index] for row in rows], np.float32) for index in range(4))
        return WindowScores(
            np.array(always_blocked, dtype=bool),
            np.zeros(len(rows), dtype=np.int64),
            margins,
            ratios,
            logits.reshape(-1, len(self.model.manifest.heads)),
            embeddings.reshape(-1, self.model.embedding_width),
        )
