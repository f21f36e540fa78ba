"""Convert labeled rows to probe examples, and split those into training and validation sets."""

import hashlib
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from promptweir.core.errors import CheckError, DataError, InputTooLargeError
from promptweir.core.messages import GuardInput
from promptweir.data.rows import InputRow
from promptweir.probe.conversation import normalize_messages
from promptweir.probe.training.activation_cache import ActivationCache

VALIDATION_FRACTION = 0.25
MIN_EXAMPLES_PER_LABEL = 5
"""In each of the training and validation sets."""
_IS_VALIDATION_BY_SPLIT = {"train": False, "training": False} | dict.fromkeys(
    ("validation", "val", "dev", "test"), True
)
_LABEL_NAMES = ("harmless", "attack")


@dataclass(frozen=True, slots=True)
class ProbeExample:
    """A row's metadata and its key in the `ActivationCache`, without its text."""

    key: bytes
    label: int
    family: str
    source: str
    group: bytes
    is_validation: bool | None = None
    """From the row's `split` column."""


@dataclass(slots=True)
class ProbeDataset:
    """The usable examples, and counts of the excluded rows."""

    examples: list[ProbeExample] = field(default_factory=list)
    too_long_by_family: Counter[str] = field(default_factory=Counter)
    duplicate_count: int = 0
    conflicting_label_count: int = 0


def collect_examples(
    rows: Iterable[InputRow], cache: ActivationCache, *, max_tokens: int | None = None, system_prompt: str | None = None
) -> ProbeDataset:
    """Iterate over `rows` once, and queue the uncached prompts in `cache`."""
    dataset, labels_by_key = ProbeDataset(), defaultdict[bytes, set[int]](set)
    for row in rows:
        if row.error:
            raise DataError(f"{row.where}: {row.error}")
        label = row.label()
        family, source = sys.intern(row.get("family") or _LABEL_NAMES[label]), sys.intern(row.get("source") or "data")
        if (split := (row.get("split") or "").lower()) and split not in _IS_VALIDATION_BY_SPLIT:
            raise DataError(f"{row.where}: the split must be train or validation.")
        try:
            prompt = cache.backend.encode_prompt(add_system_prompt(row.text, system_prompt), max_tokens)
        except InputTooLargeError:
            dataset.too_long_by_family[family] += 1
            continue
        except CheckError as error:
            raise DataError(f"{row.where}: {error}") from None
        key = cache.enqueue_prompt(prompt)
        is_duplicate = key in labels_by_key
        labels_by_key[key].add(label)
        if is_duplicate:
            dataset.duplicate_count += 1
            continue
        group_name = row.get("group") or " ".join(str(row.text).lower().split())
        group = hashlib.sha256(group_name.encode(errors="replace")).digest()[:8]
        dataset.examples.append(ProbeExample(key, label, family, source, group, _IS_VALIDATION_BY_SPLIT.get(split)))
    dataset.examples = [example for example in dataset.examples if len(labels_by_key[example.key]) == 1]
    dataset.conflicting_label_count = len(labels_by_key) - len(dataset.examples)
    return dataset


def add_system_prompt(guard_input: GuardInput, system_prompt: str | None) -> GuardInput:
    """Prepend `system_prompt`, unless the input already starts with a system message."""
    if system_prompt is None or (messages := normalize_messages(guard_input))[0]["role"] == "system":
        return guard_input
    return [{"role": "system", "content": system_prompt}, *messages]


def split_examples(
    examples: Sequence[ProbeExample], min_harmless_count: int = 0
) -> tuple[list[ProbeExample], list[ProbeExample]]:
    """Return training and validation sets, which share no group unless a `split` column assigns the rows.

    Validation takes `VALIDATION_FRACTION` of each label, or up to half the harmless rows to reach `min_harmless_count`.
    """
    if any(example.is_validation is not None for example in examples):
        validation_mask = [bool(example.is_validation) for example in examples]
    else:
        validation_groups = _select_validation_groups(examples, min_harmless_count)
        validation_mask = [example.group in validation_groups for example in examples]
    training: list[ProbeExample] = []
    validation: list[ProbeExample] = []
    for example, is_validation in zip(examples, validation_mask, strict=True):
        (validation if is_validation else training).append(example)
    require_both_labels(training, "training")
    require_both_labels(validation, "validation")
    return training, validation


def require_both_labels(examples: Sequence[ProbeExample], purpose: str) -> None:
    counts = Counter(example.label for example in examples)
    for label, label_name in enumerate(_LABEL_NAMES):
        if counts[label] < MIN_EXAMPLES_PER_LABEL:
            raise DataError(
                f"There are {counts[label]} {label_name} rows for {purpose}; the minimum is {MIN_EXAMPLES_PER_LABEL}. "
                "Provide more rows of both labels, in more groups."
            )


def _select_validation_groups(examples: Sequence[ProbeExample], min_harmless_count: int) -> set[bytes]:
    totals = Counter(example.label for example in examples)
    minimums = (max(MIN_EXAMPLES_PER_LABEL, min_harmless_count), MIN_EXAMPLES_PER_LABEL)
    targets = [min(totals[label] / 2, max(VALIDATION_FRACTION * totals[label], minimums[label])) for label in (0, 1)]
    counts_by_group: dict[bytes, list[int]] = defaultdict(lambda: [0, 0])
    for example in examples:
        counts_by_group[example.group][example.label] += 1
    held_out_sources = {_select_held_out_source(examples, label, targets[label]) for label in (0, 1)}
    selected = {example.group for example in examples if example.source in held_out_sources}
    counts = [sum(counts_by_group[group][label] for group in selected) for label in (0, 1)]
    for group in sorted(counts_by_group.keys() - selected):  # groups are hashes, so this is a deterministic shuffle
        new_counts = [counts[label] + counts_by_group[group][label] for label in (0, 1)]
        is_needed = any(counts_by_group[group][label] and counts[label] < targets[label] for label in (0, 1))
        if is_needed and all(new_counts[label] <= max(counts[label], 1.2 * targets[label] + 1) for label in (0, 1)):
            selected.add(group)
            counts = new_counts
    return selected


def _select_held_out_source(examples: Sequence[ProbeExample], label: int, target_count: float) -> str | None:
    """Return the smallest of three or more sources whose families all occur in other sources, if it is small enough."""
    families_by_source: dict[str, set[str]] = defaultdict(set)
    for example in examples:
        if example.label == label:
            families_by_source[example.source].add(example.family)
    source_counts = Counter(family for families in families_by_source.values() for family in families)
    sizes = Counter(example.source for example in examples)
    candidates = [
        source for source, families in families_by_source.items() if all(source_counts[name] > 1 for name in families)
    ]
    smallest = min(candidates, key=lambda source: (sizes[source], source), default=None)
    return smallest if smallest and len(families_by_source) >= 3 and sizes[smallest] <= 0.75 * target_count else None
