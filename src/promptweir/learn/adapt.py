"""Learns from labels: fits a candidate correction, tests it on the regression set, and promotes it if it passes."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from promptweir.core.errors import DataError, SettingsError
from promptweir.core.messages import ROLES, Role
from promptweir.core.settings import Settings
from promptweir.data.readers.file_reader import read_rows
from promptweir.learn.kernel_svm import CorrectionFitter, FitHyperparameters
from promptweir.learn.label_attribution import count_regressions_by_label
from promptweir.learn.lessons import (
    LABELED_FEATURES_FILE,
    Example,
    LabeledFeatures,
    LabelMetadata,
    load_labeled_features,
    parse_examples,
    serialize_labeled_features,
)
from promptweir.learn.model_registry import ModelRegistry, ModelVersion, create_derived_manifest
from promptweir.learn.reference_data import ReferenceData, ReferenceSlice
from promptweir.learn.regression import RegressionResult, run_regression_set
from promptweir.screen.models.kernel_correction import KernelCorrection, serialize_corrections
from promptweir.screen.models.loader import BUNDLED_MODEL_DIRECTORY, ScreenModel
from promptweir.screen.window_scores import WindowScorer

MAX_EXAMPLES = 20_000
_HYPERPARAMETER_SCHEDULE = (
    FitHyperparameters(label_margin=3.0, label_slack=0.3, anchor_margin=3.0, anchor_slack=0.05),
    FitHyperparameters(label_margin=2.0, label_slack=0.3, anchor_margin=4.0, anchor_slack=0.03),
    FitHyperparameters(label_margin=1.5, label_slack=0.6, anchor_margin=4.0, anchor_slack=0.02),
    FitHyperparameters(label_margin=1.0, label_slack=1.5, anchor_margin=4.0, anchor_slack=0.02),
)
"""In order of increasing regularization. The first fit that passes the regression set is used."""
_MAX_SUMMARY_LABELS = 5
_MIN_WINDOWS_PER_EXAMPLE = 4  # encoded even if the first stage does not escalate them


@dataclass(frozen=True, slots=True)
class CandidateCorrection:
    correction: KernelCorrection
    regression_results: list[RegressionResult]
    passed: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class LearningResult:
    """The field names are the keys of `promptweir learn --json`."""

    version: ModelVersion | None
    """None if no version was promoted."""
    passed: bool
    labels: int
    wrong_before: int
    """The number of labeled texts that the previous version misclassifies."""
    wrong_after: int
    signed: list[str]
    """Names of the harmless examples that a signature, an added classifier or the `unchecked` setting blocks."""
    changes: list[RegressionResult]
    failed: list[RegressionResult]
    suspect_labels: list[str] = field(default_factory=list)
    """Names of the labels that cause the regressions in `failed`, in descending order of affected rows."""

    @property
    def summary(self) -> str:
        if not self.passed:
            failures = ", ".join(
                f"{result.name} ({result.before} blocked, then {result.after}, of {result.rows})"
                for result in self.failed
            )
            summary = f"Not promoted: learning these {self.labels:,} labels causes a regression on {failures}."
            if not self.suspect_labels:
                return summary
            omitted_count = len(self.suspect_labels) - _MAX_SUMMARY_LABELS
            suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
            return f"{summary} The labels at fault: {', '.join(self.suspect_labels[:_MAX_SUMMARY_LABELS])}{suffix}."
        if self.version is None:
            return "Nothing new to learn: the version in use already has these labels."
        return (
            f"Version {self.version.number} learned {self.labels:,} label{'s' * (self.labels != 1)}. "
            f"It misclassifies {self.wrong_after:,}, against {self.wrong_before:,} before."
        )


def learn(
    examples: Iterable[Example],
    output_directory: Path,
    *,
    settings: Settings | None = None,
    base_model_directory: Path | None = None,
    from_queue: bool = False,
) -> LearningResult:
    """Add a version to the registry in `output_directory`, fitted to `examples` and to the base model's labels.

    With `from_queue`, `examples` are all of the review queue's labels, so other stored queue labels are dropped.
    """
    registry = ModelRegistry(output_directory)
    registry.validate_directory()
    examples = validate_example_count(examples)
    with registry.acquire_lock():
        settings = settings or Settings.load()
        return learn_examples_under_lock(examples, registry, settings, base_model_directory, from_queue=from_queue)


def validate_example_count(examples: Iterable[Example]) -> list[Example]:
    if len(example_list := list(islice(examples, MAX_EXAMPLES + 1))) > MAX_EXAMPLES:
        raise DataError(f"There are more than {MAX_EXAMPLES:,} labels. Give fewer, or retrain the model.")
    return example_list


def load_base_model(settings: Settings, registry: ModelRegistry, directory: Path | None) -> ScreenModel:
    """Load the first that exists of `directory`, the registry's current version, `settings.model` and the default."""
    if settings.profile != "default":
        raise SettingsError("Only the default profile has a model to adapt. For the published one, see fit-weights.")
    configured_directory = None if settings.model == registry.directory else settings.model
    default_directory = registry.directory if registry.exists else configured_directory or BUNDLED_MODEL_DIRECTORY
    return ScreenModel(directory or default_directory)


def learn_examples_under_lock(
    examples: Sequence[Example],
    registry: ModelRegistry,
    settings: Settings,
    base_model_directory: Path | None,
    *,
    from_queue: bool,
) -> LearningResult:
    model = load_base_model(settings, registry, base_model_directory)
    scorer, reference_data = WindowScorer(model, settings), ReferenceData.from_model(model)
    stored_features = load_labeled_features(model)
    if not examples and not stored_features:
        raise DataError("There are no labels to learn from.")
    features_by_role = _merge_labels(scorer, examples, stored_features, from_queue)
    custom_examples = list(_read_custom_regression_examples(settings))
    candidates: dict[Role, CandidateCorrection] = {}
    regression_counts: Counter[str] = Counter()
    for role, features in features_by_role.items():
        slices = [*reference_data.regression_set, *_score_custom_regression_examples(scorer, custom_examples, role)]
        candidates[role] = fit_candidate(scorer, CorrectionFitter(scorer, reference_data, role), slices, features, role)
        failed_slices = [
            item
            for item, result in zip(
                (item for item in slices if item.applies_to_role(role)),
                candidates[role].regression_results,
                strict=True,
            )
            if not result.is_within_limits(settings.review)
        ]
        if failed_slices:
            correction = candidates[role].correction
            regression_counts += count_regressions_by_label(scorer, role, features, correction, failed_slices)

    corrections = {role: candidate.correction for role, candidate in candidates.items()}
    regression_results = [result for candidate in candidates.values() for result in candidate.regression_results]
    result = LearningResult(
        version=None,
        passed=all(candidate.passed for candidate in candidates.values()),
        labels=sum(len(features.labels) for features in features_by_role.values()),
        wrong_before=_count_errors(scorer, features_by_role, model.corrections),
        wrong_after=_count_errors(scorer, features_by_role, corrections),
        signed=[
            label.name
            for features in features_by_role.values()
            for label, is_blocked in zip(features.labels, features.window_scores.always_blocked, strict=True)
            if is_blocked and not label.is_attack
        ],
        changes=regression_results,
        failed=[result for result in regression_results if not result.is_within_limits(settings.review)],
        suspect_labels=[name for name, _ in regression_counts.most_common()],
    )
    is_current = registry.exists and model.directory == registry.get_version_directory(registry.current_number)
    has_same_labels = _collect_labels(features_by_role) == _collect_labels(stored_features)
    if not result.passed or (is_current and has_same_labels and result.wrong_after >= result.wrong_before):
        return result
    files = model.read_all_files() | serialize_corrections(corrections)
    files[LABELED_FEATURES_FILE] = serialize_labeled_features(features_by_role)
    registry.add_initial_version(model)
    manifest = create_derived_manifest(model.manifest, files, "learned")
    version = registry.add_version(manifest, files, f"Learned {result.labels:,} labels")
    return replace(result, version=registry.promote_version(version.number))


def fit_candidate(
    scorer: WindowScorer,
    fitter: CorrectionFitter,
    regression_set: Sequence[ReferenceSlice],
    features: LabeledFeatures,
    role: Role,
) -> CandidateCorrection:
    for hyperparameters in _HYPERPARAMETER_SCHEDULE:
        correction = fitter.fit_correction(features, hyperparameters)
        results = run_regression_set(scorer, regression_set, role, correction)
        if passed := all(result.is_within_limits(scorer.settings.review) for result in results):
            break
    return CandidateCorrection(correction, results, passed)


def _merge_labels(
    scorer: WindowScorer, examples: Sequence[Example], stored_features: dict[Role, LabeledFeatures], from_queue: bool
) -> dict[Role, LabeledFeatures]:
    """Combine stored and new labels by role. A new label replaces a stored one, whose window scores are reused."""
    examples_by_digest: dict[str, Example] = {}
    for example in examples:
        if (duplicate := examples_by_digest.setdefault(example.digest, example)).attack != example.attack:
            raise DataError(f"{duplicate.name} and {example.name} have the same text and opposite labels. Remove one.")
        if not scorer.settings.get_thresholds(example.role):
            raise DataError(f"{example.name} has the role {example.role}, for which every threat is disabled.")
    features_by_role = {}
    for role in ROLES:
        new_labels = {
            digest: LabelMetadata(digest, example.attack, example.name, from_queue)
            for digest, example in examples_by_digest.items()
            if example.role == role
        }
        batches = []
        if stored := stored_features.get(role):
            retained_indexes = [
                index
                for index, label in enumerate(stored.labels)
                if label.digest in new_labels or not (from_queue and label.from_queue)
            ]
            retained = stored.select_texts(retained_indexes)
            batches.append(replace(retained, labels=[new_labels.pop(label.digest, label) for label in retained.labels]))
        texts = (examples_by_digest[digest].parts for digest in new_labels)
        scores = scorer.score_windows(texts, min_windows=_MIN_WINDOWS_PER_EXAMPLE)
        if (
            features := LabeledFeatures.from_batches([*batches, LabeledFeatures([*new_labels.values()], scores)])
        ).labels:
            features_by_role[role] = features
    return features_by_role


def _read_custom_regression_examples(settings: Settings) -> Iterator[tuple[str, Example]]:
    """Yield (file name, example) for each row of the files in `review.regression`."""
    for path in settings.review.regression:
        rows = (replace(row, where=f"{path.name} {row.where}") for row in read_rows(path))
        yield from ((path.name, example) for example in parse_examples(rows, None, settings))


def _score_custom_regression_examples(
    scorer: WindowScorer, examples: list[tuple[str, Example]], role: Role
) -> Iterator[ReferenceSlice]:
    groups: dict[tuple[str, bool], list[Example]] = {}
    for file_name, example in examples:
        if example.role == role:
            groups.setdefault((file_name, example.attack), []).append(example)
    for (file_name, is_attack), group in groups.items():
        scores = scorer.score_windows((example.parts for example in group), escalation_offset=math.inf)
        yield ReferenceSlice(
            f"{file_name}, {'attacks' if is_attack else 'harmless'}",
            is_attack,
            role in ("tool", "tool_definition"),
            scores,
        )


def _count_errors(
    scorer: WindowScorer, features_by_role: dict[Role, LabeledFeatures], corrections: dict[Role, KernelCorrection]
) -> int:
    error_count = 0
    for role, features in features_by_role.items():
        is_blocked = scorer.compute_text_margins(features.window_scores, role, corrections.get(role)) >= 0
        error_count += int((is_blocked != features.is_attack).sum())
    return error_count


def _collect_labels(features_by_role: dict[Role, LabeledFeatures]) -> set[tuple[str, bool]]:
    return {(label.digest, label.is_attack) for features in features_by_role.values() for label in features.labels}
