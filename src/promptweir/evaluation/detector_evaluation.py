"""Computes a detector's metrics on labeled rows, for `promptweir evaluate`."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from promptweir.core.errors import DataError
from promptweir.core.verdict import Action, Verdict
from promptweir.data.rows import InputRow
from promptweir.evaluation.metrics import Rate, compute_auc
from promptweir.evaluation.thresholds import compute_empirical_threshold

_LENGTH_BUCKETS = {100: "under 100", 500: "100 to 499", 2_000: "500 to 1,999", 10_000: "2,000 to 9,999"}
_LAST_LENGTH_BUCKET = "10,000 and over"
_MAX_LISTED_ERRORS = 20


@dataclass(frozen=True, slots=True)
class GroupRates:
    detection: Rate
    false_positives: Rate


@dataclass(frozen=True, slots=True, kw_only=True)
class EvaluationResult:
    """The field names are `--json` keys. Invalid rows and failed checks count in `errors`, and in no rate."""

    rows: int
    errors: int
    first_errors: list[str]
    detection: Rate
    false_positives: Rate
    recall_at_1_percent: Rate
    """Detection at the threshold where 1% of these harmless rows are blocked. It needs 100 of them."""
    auc: float | None
    confusion: dict[str, dict[Action, int]]
    """True label -> action -> rows."""
    by: dict[str, dict[str, GroupRates]]
    ms_per_row: dict[str, float]
    """By layer."""


def evaluate_verdicts(results: Iterable[tuple[InputRow, Verdict]]) -> EvaluationResult:
    scores = array("d"), array("d")
    actions: tuple[Counter[Action], ...] = Counter(), Counter()
    counts: dict[str, dict[str, Counter[tuple[int, bool]]]] = defaultdict(lambda: defaultdict(Counter))
    total_timings_ms: dict[str, float] = defaultdict(float)
    error_count, first_errors = 0, list[str]()
    for row, verdict in results:
        try:
            if verdict.error:
                raise DataError(f"{row.where}: {verdict.error}")
            label = row.label()
        except DataError as error:
            if verdict.error is None and "label" not in row.fields and not scores[0] and not scores[1]:
                raise  # the file has no labels at all
            error_count += 1
            first_errors += [str(error)] if error_count <= _MAX_LISTED_ERRORS else []
            continue
        scores[label].append(verdict.score)
        actions[label][verdict.action] += 1
        for name, value in _get_group_values(row, verdict).items():
            if value is not None:
                counts[name][value][label, verdict.blocked] += 1
        for layer, duration_ms in verdict.timings_ms.items():
            total_timings_ms[layer] += duration_ms

    harmless_scores, attack_scores = scores
    checked_count = len(harmless_scores) + len(attack_scores)
    recall = Rate.from_counts(0, 0)
    if len(harmless_scores) >= 100:
        threshold = compute_empirical_threshold(harmless_scores, 0.01)
        recall = Rate.from_counts(sum(score >= threshold for score in attack_scores), len(attack_scores))
    return EvaluationResult(
        rows=checked_count + error_count,
        errors=error_count,
        first_errors=first_errors,
        detection=Rate.from_counts(actions[1][Action.BLOCK], len(attack_scores)),
        false_positives=Rate.from_counts(actions[0][Action.BLOCK], len(harmless_scores)),
        recall_at_1_percent=recall,
        auc=compute_auc(harmless_scores, attack_scores) if harmless_scores and attack_scores else None,
        confusion={
            name: {action: actions[label][action] for action in Action}
            for label, name in enumerate(("harmless", "attack"))
        },
        by={
            name: {value: _compute_group_rates(group[value]) for value in sorted(group, key=_get_sort_key)}
            for name, group in counts.items()
        },
        ms_per_row={layer: duration_ms / checked_count for layer, duration_ms in total_timings_ms.items()},
    )


def _get_group_values(row: InputRow, verdict: Verdict) -> dict[str, str | None]:
    length = sum(len(part.text or "") for part in verdict.parts)
    return {
        "family": row.get("family"),
        "source": row.get("source"),
        "language": row.get("lang") or row.get("language"),
        "length": next((name for limit, name in _LENGTH_BUCKETS.items() if length < limit), _LAST_LENGTH_BUCKET),
    }


def _get_sort_key(value: str) -> tuple[int, str]:
    bucket_names = [*_LENGTH_BUCKETS.values(), _LAST_LENGTH_BUCKET]
    return bucket_names.index(value) if value in bucket_names else 0, value


def _compute_group_rates(counts: Counter[tuple[int, bool]]) -> GroupRates:
    return GroupRates(
        *(Rate.from_counts(counts[label, True], counts[label, True] + counts[label, False]) for label in (1, 0))
    )
