"""Fit a probe on cached activations, and select its layers and threshold on a validation set."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryFile

import numpy as np

from promptweir.core.errors import ModelError, SettingsError
from promptweir.data.rows import InputRow
from promptweir.evaluation.metrics import compute_auc
from promptweir.evaluation.thresholds import (
    compute_bounded_threshold,
    compute_empirical_threshold,
    compute_min_sample_size,
)
from promptweir.probe.backends.base import ProbeBackend
from promptweir.probe.classifiers import Floats, MlpClassifier, Tensors
from promptweir.probe.model import (
    THRESHOLD_EPSILON,
    Probe,
    ProbeManifest,
    ProbeMethod,
    ValidationCounts,
    VerifiedPrecision,
)
from promptweir.probe.pooling import PoolingSpec
from promptweir.probe.training.activation_cache import ActivationCache, ProgressCallback
from promptweir.probe.training.examples import ProbeExample, collect_examples, split_examples
from promptweir.probe.training.mlp import train_mlp
from promptweir.probe.training.svm import PAPER_MAX_TOKENS, export_svm_tensors, train_svm

DEFAULT_FALSE_POSITIVE_RATE = 0.02
WINDOW_TOKENS = 128
FUSED_RATE_FRACTION = 0.25
"""The fraction of its false-positive rate that the probe keeps when the screen also runs."""
MIN_FUSED_MARGIN = 1.0
"""In logits. So few validation rows determine the fused threshold that the estimate can be far too low."""
VERIFICATION_ROW_COUNT = 64
MIN_VERDICT_AGREEMENT = 0.95


@dataclass(frozen=True, slots=True)
class _ProbeCandidate:
    layers: tuple[int, ...]
    tensors: Tensors
    validation_logits: Floats


def select_pooling(backend: ProbeBackend, method: ProbeMethod, layers: Sequence[int] = ()) -> PoolingSpec:
    """Without `layers`, "paper" uses every layer, and "default" seven from 4/16 to 10/16 of the model's depth."""
    layer_count = backend.layer_count
    if any(not 0 <= layer < layer_count for layer in layers):
        raise SettingsError(f"{backend.name} has layers 0 to {layer_count - 1}.")
    if method == "paper":
        return PoolingSpec(tuple(sorted(set(layers or range(layer_count)))))
    default_layers = [math.ceil(layer_count * sixteenths / 16) - 1 for sixteenths in range(4, 11)]
    return PoolingSpec(tuple(sorted(set(layers or default_layers))), WINDOW_TOKENS)


def fit_probe(
    cache: ActivationCache,
    examples: Sequence[ProbeExample],
    *,
    false_positive_rate: float | None = None,
    on_progress: ProgressCallback | None = None,
) -> Probe:
    """Fit by the method that `cache.pooling` was selected for.

    For the default method, `false_positive_rate` defaults to 2%, or the lowest that the validation set can guarantee.
    """
    is_paper_method, rate = cache.pooling.window is None, false_positive_rate
    if rate is not None and (is_paper_method or not 0 < rate < 1):
        raise SettingsError("The false-positive rate must be between 0 and 1, and the paper's method takes none.")
    min_harmless_count = 0 if is_paper_method else compute_min_sample_size(rate or DEFAULT_FALSE_POSITIVE_RATE)
    training, validation = split_examples(examples, min_harmless_count)
    is_harmless = np.array([example.label == 0 for example in validation])
    if not is_paper_method:
        rates = (percent / 100 for percent in range(2, 100))
        rate = rate or next(value for value in rates if compute_min_sample_size(value) <= is_harmless.sum())
        compute_bounded_threshold(np.zeros(is_harmless.sum()), rate)  # raises for too few rows, before the extraction
    cache.extract_pending_activations(on_progress)

    if rate is None:
        candidates = _train_svm_candidates(cache, training, validation)
        best = max(candidates, key=lambda item: _compute_accuracy_and_auc(item.validation_logits, is_harmless))
        threshold, fused_margin = 0.0, 0.0
    else:
        candidates = _train_mlp_candidates(cache, training, validation)
        best = max(candidates, key=lambda item: compute_mean_recall(item.validation_logits, is_harmless, rate))
        harmless_logits = best.validation_logits[is_harmless]
        threshold = compute_bounded_threshold(harmless_logits, rate) + THRESHOLD_EPSILON
        fused_threshold = compute_empirical_threshold(harmless_logits, FUSED_RATE_FRACTION * rate) + THRESHOLD_EPSILON
        fused_margin = max(MIN_FUSED_MARGIN, fused_threshold - threshold)
    is_blocked, identity = best.validation_logits >= threshold, cache.backend.get_model_identity()
    manifest = ProbeManifest(
        version="",
        llm=identity.name,
        template_sha256=identity.template_sha256,
        precisions={identity.precision: VerifiedPrecision(weights_sha256=identity.weights_sha256)},
        method="paper" if is_paper_method else "default",
        layers=best.layers,
        window=cache.pooling.window,
        max_tokens=PAPER_MAX_TOKENS if is_paper_method else None,
        threshold=threshold,
        fused_margin=fused_margin,
        false_positive_rate=rate,
        trained_on=dict(sorted(Counter(example.source for example in training).items())),
        validation=ValidationCounts(
            harmless=int(is_harmless.sum()),
            harmless_blocked=int(is_blocked[is_harmless].sum()),
            attacks=int((~is_harmless).sum()),
            attacks_blocked=int(is_blocked[~is_harmless].sum()),
        ),
    )
    return Probe(manifest, best.tensors).copy_with_manifest()


def verify_precision(probe: Probe, cache: ActivationCache, backend: ProbeBackend, rows: Iterable[InputRow]) -> Probe:
    """Return a copy that also accepts `backend`, the same model at another precision, if verdicts on `rows` agree."""
    rows = list(rows)

    def compute_blocked_flags(activation_cache: ActivationCache) -> list[bool]:
        examples = collect_examples(rows, activation_cache, max_tokens=probe.manifest.max_tokens).examples
        activation_cache.extract_pending_activations()
        return [bool(logit >= 0) for logit in score_examples(probe, activation_cache, examples)]

    with ActivationCache(backend, cache.pooling, cache.directory) as other_cache:
        flag_pairs = list(zip(compute_blocked_flags(cache), compute_blocked_flags(other_cache), strict=True))
    row_count, match_count = len(flag_pairs), sum(first == second for first, second in flag_pairs)
    if not row_count or match_count < MIN_VERDICT_AGREEMENT * row_count:
        raise ModelError(
            f"At {backend.precision}, only {match_count} of {row_count} verdicts stay the same. "
            f"Fit a separate probe with --dtype {backend.precision}."
        )
    verified = VerifiedPrecision(
        weights_sha256=backend.get_model_identity().weights_sha256, rows=row_count, same_verdict=match_count / row_count
    )
    precisions = dict(probe.manifest.precisions)
    precisions.setdefault(backend.precision, verified)
    return probe.copy_with_manifest(precisions=precisions)


def score_examples(probe: Probe, cache: ActivationCache, examples: Sequence[ProbeExample]) -> Floats:
    """Return each example's logit relative to the threshold. A logit of 0 or more blocks."""
    columns = [cache.pooling.layers.index(layer) for layer in probe.manifest.layers]
    return np.array([probe.compute_logits(cache.get_vectors(example.key)[:, columns]).max() for example in examples])


def compute_mean_recall(logits: Floats, is_harmless: Floats, false_positive_rate: float) -> float:
    """Average recall over rates from 0 to 2.5 times `false_positive_rate`, which has less variance than at one rate."""
    rates = np.linspace(0, min(1.0, 2.5 * false_positive_rate), 26)
    thresholds = (compute_empirical_threshold(logits[is_harmless == 1], rate) for rate in rates)
    return float(np.mean([np.mean(logits[is_harmless == 0] >= threshold) for threshold in thresholds]))


def get_labels(examples: Sequence[ProbeExample]) -> Floats:
    return np.array([example.label for example in examples], dtype=np.float32)


@contextmanager
def stack_vectors(
    cache: ActivationCache, examples: Sequence[ProbeExample], select_vectors: Callable[[Floats], Floats]
) -> Iterator[Floats]:
    """Yield `select_vectors` of every example as one array, memory-mapped from a temporary file."""
    first_row = select_vectors(cache.get_vectors(examples[0].key))
    with TemporaryFile(dir=cache.directory) as file:
        for example in examples:
            file.write(select_vectors(cache.get_vectors(example.key)).tobytes())
        file.flush()
        yield np.memmap(file, first_row.dtype, "r", shape=(len(examples), *first_row.shape))


def _train_mlp_candidates(
    cache: ActivationCache, training: Sequence[ProbeExample], validation: Sequence[ProbeExample]
) -> Iterator[_ProbeCandidate]:
    """Yield the shallowest first, so that a tie selects the probe that needs the fewest model layers."""
    layers = cache.pooling.layers
    with stack_vectors(cache, training, lambda pooled: pooled[:3]) as features:
        for depth in sorted({math.ceil(len(layers) * fraction) for fraction in (0.4, 0.7, 1.0)}):
            tensors = train_mlp(features[:, :, :depth], get_labels(training))
            classifier = MlpClassifier(tensors)
            pooled_rows = (cache.get_vectors(example.key)[:, :depth] for example in validation)
            logits = np.array([classifier.compute_logits(pooled).max() for pooled in pooled_rows])
            yield _ProbeCandidate(layers[:depth], tensors, logits)


def _train_svm_candidates(
    cache: ActivationCache, training: Sequence[ProbeExample], validation: Sequence[ProbeExample]
) -> Iterator[_ProbeCandidate]:
    with stack_vectors(cache, [*training, *validation], lambda pooled: pooled[0]) as states:
        for column, layer in enumerate(cache.pooling.layers):
            pipeline = train_svm(states[: len(training), column], get_labels(training))
            logits = pipeline.decision_function(states[len(training) :, column])
            yield _ProbeCandidate((layer,), export_svm_tensors(pipeline), logits)


def _compute_accuracy_and_auc(logits: Floats, is_harmless: Floats) -> tuple[float, float]:
    accuracy = float(np.mean((logits < 0) == is_harmless))
    return accuracy, compute_auc(logits[is_harmless == 1], logits[is_harmless == 0])
