"""Fit and test GUARD-SLM's classifier at each layer."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from promptweir.evaluation.metrics import Rate, compute_auc
from promptweir.evaluation.thresholds import compute_empirical_threshold
from promptweir.probe.classifiers import Floats
from promptweir.probe.training.activation_cache import ActivationCache
from promptweir.probe.training.examples import ProbeExample
from promptweir.probe.training.fit import DEFAULT_FALSE_POSITIVE_RATE, get_labels, stack_vectors
from promptweir.probe.training.svm import train_svm

RANDOM_SEED = 42


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerResult:
    layer: int
    group: str
    detection: Rate
    false_positives: Rate
    by_family: dict[str, Rate]
    """Detection rates."""
    by_source: dict[str, Rate]
    """False-positive rates."""
    detection_at_2_percent: Rate
    """The detection rate at the threshold that blocks 2% of the harmless test rows."""
    auc: float
    embedding: Floats = field(repr=False)
    """[points, 2]"""


def sample_plot_examples(examples: Sequence[ProbeExample], max_count: int) -> list[ProbeExample]:
    """Sample examples for t-SNE, round-robin over the attack families and the harmless sources."""
    strata: dict[tuple[int, str], list[ProbeExample]] = defaultdict(list)
    for example in random.Random(RANDOM_SEED).sample(examples, len(examples)):
        strata[example.label, example.family if example.label else example.source].append(example)
    return [example for example in chain(*zip_longest(*strata.values())) if example][:max_count]


def analyze_layers(
    cache: ActivationCache,
    training: Sequence[ProbeExample],
    test: Sequence[ProbeExample],
    points: Sequence[ProbeExample],
) -> Iterator[LayerResult]:
    """`cache` must already contain every example."""
    is_attack = get_labels(test) == 1
    families, sources = np.array([example.family for example in test]), np.array([example.source for example in test])
    with stack_vectors(cache, [*training, *test, *points], lambda pooled: pooled[0]) as states:
        for column, layer in enumerate(cache.pooling.layers):
            training_states, test_states, plot_states = np.split(
                states[:, column], [len(training), len(training) + len(test)]
            )
            logits = train_svm(training_states, get_labels(training)).decision_function(test_states)
            is_blocked = logits >= 0
            yield LayerResult(
                layer=layer,
                group=get_layer_group(layer, cache.backend.layer_count),
                detection=_compute_rate(is_blocked[is_attack]),
                false_positives=_compute_rate(is_blocked[~is_attack]),
                by_family={
                    str(family): _compute_rate(is_blocked[is_attack & (families == family)])
                    for family in np.unique(families[is_attack])
                },
                by_source={
                    str(source): _compute_rate(is_blocked[~is_attack & (sources == source)])
                    for source in np.unique(sources[~is_attack])
                },
                detection_at_2_percent=_compute_rate(
                    logits[is_attack] >= compute_empirical_threshold(logits[~is_attack], DEFAULT_FALSE_POSITIVE_RATE)
                ),
                auc=compute_auc(logits[~is_attack], logits[is_attack]),
                embedding=compute_embedding(plot_states),
            )


def compute_embedding(states: Floats) -> Floats:
    """Run t-SNE with the settings of the paper's Table 7, reduced only for a very small sample."""
    reduced = PCA(min(128, *states.shape), random_state=RANDOM_SEED).fit_transform(states)
    perplexity = min(30.0, len(states) - 1)
    tsne = TSNE(
        2, perplexity=perplexity, learning_rate="auto", init="pca", metric="euclidean", random_state=RANDOM_SEED
    )
    return np.asarray(tsne.fit_transform(reduced))


def _compute_rate(flags: Floats) -> Rate:
    return Rate.from_counts(int(flags.sum()), len(flags))


def get_layer_group(layer: int, layer_count: int) -> str:
    """As in the paper, "early" is the first 40% of the layers, and "middle" extends to 70%."""
    return "early" if layer < round(0.4 * layer_count) else "middle" if layer < round(0.7 * layer_count) else "late"
