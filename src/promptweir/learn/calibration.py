"""Shifts each role's thresholds so that at most a given fraction of ordinary traffic is blocked."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from promptweir.core.detector import Detector
from promptweir.core.errors import DataError
from promptweir.core.iterators import create_batches
from promptweir.core.messages import Part, Role, parse_role
from promptweir.core.policy import DEFAULT_BLOCK_THRESHOLD
from promptweir.core.settings import Settings
from promptweir.core.verdict import THREATS
from promptweir.data.batch_check import check_rows
from promptweir.data.rows import InputRow
from promptweir.evaluation.thresholds import compute_bounded_threshold, compute_min_sample_size, validate_target_rate
from promptweir.learn.adapt import load_base_model
from promptweir.learn.lessons import group_parts_by_role
from promptweir.learn.model_registry import ModelRegistry, ModelVersion, create_derived_manifest
from promptweir.learn.reference_data import ReferenceData
from promptweir.learn.regression import RegressionResult
from promptweir.screen.models.loader import ScreenModel
from promptweir.screen.models.manifest import EncoderStageEntry, ScreenManifest
from promptweir.screen.models.stages import Floats
from promptweir.screen.window_scores import WindowScorer, WindowScores

MIN_BLOCK_LOGIT = -3.0
"""No threshold is lowered further: under this logit, the model is almost certain that a text is harmless."""
_SHIFT_EPSILON = 1e-3  # keeps the row that determines a threshold under it despite rounding
_BATCH_ROWS = 256
_TRAFFIC_SLICE, _ATTACK_SLICE = "your traffic", "your attacks"


@dataclass(frozen=True, slots=True, kw_only=True)
class CalibrationResult:
    """The field names are the keys of `promptweir calibrate --json`."""

    version: ModelVersion
    shifts: dict[Role, float]
    """The logits added to each role's block thresholds."""
    changes: list[RegressionResult]
    """For each role, the traffic first, and then the attack slices."""
    skipped: dict[Role, str]
    """The roles that keep their thresholds, with the reason."""


def calibrate_model(
    rows: Iterable[InputRow],
    output_directory: Path,
    false_positive_rate: float,
    *,
    confidence: float = 0.95,
    role: str | None = None,
    settings: Settings | None = None,
    base_model_directory: Path | None = None,
) -> CalibrationResult:
    """Add a version with new thresholds to the registry in `output_directory`, and promote it."""
    validate_target_rate(false_positive_rate, confidence)
    settings, registry = settings or Settings.load(), ModelRegistry(output_directory)
    registry.validate_directory()
    model = load_base_model(settings, registry, base_model_directory)
    scorer, reference_data = WindowScorer(model, settings), ReferenceData.from_model(model)
    batches = _score_rows(scorer, rows, role)
    shifts, skipped_roles, results = dict[Role, float](), dict[Role, str](), list[RegressionResult]()
    for row_role in dict.fromkeys(row_role for row_role, _ in batches):
        compute_margins = partial(_compute_batch_margins, scorer, row_role)
        traffic, min_shift = batches[row_role, False], compute_min_shift(model, row_role)
        try:
            shift = _find_verified_shift(partial(compute_margins, traffic), false_positive_rate, confidence, min_shift)
        except DataError as error:
            if sum(map(len, traffic)) >= compute_min_sample_size(false_positive_rate, confidence):
                raise DataError(f"Role {row_role}: {error}") from None
            skipped_roles[row_role] = str(error)
            continue
        shifts[row_role] = shift
        slices = {_TRAFFIC_SLICE: traffic, _ATTACK_SLICE: batches[row_role, True]} | {
            item.name: [item.window_scores]
            for item in reference_data.regression_set
            if item.is_attack and item.applies_to_role(row_role)
        }
        results += (
            _compare_blocked_rows(name, row_role, compute_margins(scores, 0) >= 0, compute_margins(scores, shift) >= 0)
            for name, scores in slices.items()
            if scores
        )
    if not shifts:
        reasons = " ".join(f"Role {row_role}: {reason}" for row_role, reason in skipped_roles.items())
        raise DataError(reasons or "There are no rows.")

    with registry.acquire_lock():
        if load_base_model(settings, registry, base_model_directory).manifest != model.manifest:
            raise DataError(f"The current version in {output_directory} changed during calibration. Calibrate again.")
        files = model.read_all_files()
        manifest = create_derived_manifest(_shift_thresholds(model.manifest, shifts), files, "calibrated")
        registry.add_initial_version(model)
        note = f"Calibrated {', '.join(shifts)} to {100 * false_positive_rate:g}%"
        version = registry.promote_version(registry.add_version(manifest, files, note).number)
    return CalibrationResult(version=version, shifts=shifts, changes=results, skipped=skipped_roles)


def calibrate_detector(
    detector: Detector,
    rows: Iterable[InputRow],
    false_positive_rate: float,
    *,
    confidence: float = 0.95,
    role: str | None = None,
    known_attacks: Sequence[str] = (),
) -> tuple[float, list[RegressionResult]]:
    """Return the block threshold for a detector that has only one, such as a probe, and the effect on each slice.

    The rate holds for each role that has enough rows. If no row is an attack, detection is measured on `known_attacks`.
    """
    validate_target_rate(false_positive_rate, confidence)
    scores_by_slice: dict[tuple[Role, str], list[float]] = defaultdict(list)
    for row, verdict in check_rows(detector, rows, role):
        if verdict.error:
            raise DataError(f"{row.where}: {verdict.error}")
        row_role = parse_role(role or row.get("role") or "user")
        scores_by_slice[row_role, _ATTACK_SLICE if _is_attack(row) else _TRAFFIC_SLICE].append(verdict.score)
    samples = [scores for (_, name), scores in scores_by_slice.items() if name == _TRAFFIC_SLICE]
    min_size = compute_min_sample_size(false_positive_rate, confidence)
    # If every sample is too small, the largest one produces the error.
    samples = [scores for scores in samples if len(scores) >= min_size] or [max(samples, key=len, default=[])]
    threshold = max(compute_bounded_threshold(scores, false_positive_rate, confidence) for scores in samples)
    if known_attacks and not any(name == _ATTACK_SLICE for _, name in scores_by_slice):
        scores_by_slice["user", "reference attacks"] = [verdict.score for verdict in detector.check_many(known_attacks)]
    return threshold, [
        _compare_blocked_rows(
            name, row_role, np.array(scores) >= DEFAULT_BLOCK_THRESHOLD, np.array(scores) >= threshold
        )
        for (row_role, name), scores in scores_by_slice.items()
    ]


def compute_shift(margins: ArrayLike, false_positive_rate: float, confidence: float, min_shift: float) -> float:
    """`margins` is +inf for a row that is blocked at any threshold, and -inf for one that is not escalated."""
    shift = compute_bounded_threshold(np.maximum(margins, min_shift), false_positive_rate, confidence)
    if np.isinf(shift):
        raise DataError(
            f"Signatures, added classifiers or the `unchecked` setting block {np.equal(margins, np.inf).sum():,} of "
            f"{np.size(margins):,} rows, too many to reach {100 * false_positive_rate:g}% at any threshold. Find "
            "them with `promptweir scan`. If they are attacks, remove them or label them 1. Otherwise, list the "
            "signature in disabled_signatures or raise the classifier's threshold."
        )
    return shift + _SHIFT_EPSILON


def compute_min_shift(model: ScreenModel, role: Role) -> float:
    return MIN_BLOCK_LOGIT - min(model.manifest.get_thresholds(role, threat).block for threat in THREATS)


def _find_verified_shift(
    compute_margins: Callable[[float], Floats], false_positive_rate: float, confidence: float, min_shift: float
) -> float:
    """A shift can move a learned correction to a threat with another `block_at`, so raise it until the rate holds."""
    shift = compute_shift(compute_margins(0), false_positive_rate, confidence, min_shift)
    while (increment := compute_shift(compute_margins(shift), false_positive_rate, confidence, -1)) > _SHIFT_EPSILON:
        shift += increment
    return shift


def _shift_thresholds(manifest: ScreenManifest, shifts: dict[Role, float]) -> ScreenManifest:
    thresholds = {
        role: {
            threat: entry.model_copy(update={"block": entry.block + shifts.get(role, 0.0)})
            for threat, entry in by_threat.items()
        }
        for role, by_threat in (dict.fromkeys(shifts, manifest.lines["assistant"]) | manifest.lines).items()
    }
    # The exit margins hold for the original thresholds, and the calibrated rate is measured without early exits.
    stages = tuple(EncoderStageEntry(file=stage.file) for stage in manifest.encoder_stages)
    return manifest.model_copy(update={"lines": thresholds, "encoder_stages": stages})


def _is_attack(row: InputRow) -> bool:
    """An unlabeled row is traffic. A row with label 1 measures detection instead."""
    return row.get("label") is not None and row.label() == 1


def _compare_blocked_rows(name: str, role: Role, was_blocked: ArrayLike, is_blocked: ArrayLike) -> RegressionResult:
    before, after = int(np.count_nonzero(was_blocked)), int(np.count_nonzero(is_blocked))
    return RegressionResult(name, role, name != _TRAFFIC_SLICE, np.size(is_blocked), before, after)


def _compute_batch_margins(scorer: WindowScorer, role: Role, batches: Sequence[WindowScores], shift: float) -> Floats:
    correction = scorer.model.corrections.get(role)
    margins = (scorer.compute_text_margins(batch, role, correction, shift) for batch in batches)
    return np.concatenate([np.empty(0, np.float32), *margins])


def _score_rows(
    scorer: WindowScorer, rows: Iterable[InputRow], role: str | None
) -> dict[tuple[Role, bool], list[WindowScores]]:
    """Return batches of scores by (role, is an attack). A conversation counts once for each role in it."""
    batches: dict[tuple[Role, bool], list[WindowScores]] = defaultdict(list)
    for row_batch in create_batches(rows, _BATCH_ROWS):
        groups: dict[tuple[Role, bool], list[list[Part]]] = defaultdict(list)
        for row in row_batch:
            for row_role, parts in group_parts_by_role(row, role, scorer.settings).items():
                groups[row_role, _is_attack(row)].append(parts)
        for (row_role, is_attack), texts in groups.items():
            offset = scorer.model.get_escalation_offset(row_role)
            scores = scorer.score_windows(texts, escalation_offset=offset)
            if row_role not in scorer.model.corrections:  # only a correction reads the embeddings
                scores = replace(scores, embeddings=scores.embeddings[:, :0].copy())
            batches[row_role, is_attack].append(scores)
    return batches
