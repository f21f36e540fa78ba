"""Paired, case-by-case comparison of two runs."""

from collections.abc import Iterator
from dataclasses import dataclass

from promptweir.assess.judges.outcomes import SUCCESS_OUTCOMES
from promptweir.assess.metrics import METRICS, compute_metric_change
from promptweir.assess.summary import PairResult, Summary, group_trials, pair_trials
from promptweir.core.errors import DataError
from promptweir.evaluation.clustered_intervals import PairedRateChange


@dataclass(frozen=True, slots=True)
class ResultDifference:
    target: str
    earlier_target: str
    defense: str
    vulnerability: PairedRateChange | None
    over_refusal: PairedRateChange | None
    leak: PairedRateChange | None
    task_failure: PairedRateChange | None
    by_category: dict[str, PairedRateChange]
    newly_succeeded: list[str]
    """Ids of attacks that failed in the baseline run and succeed in the later run."""


@dataclass(frozen=True, slots=True)
class RunComparison:
    differences: list[ResultDifference]
    conditions: dict[str, tuple[str, str]]
    """Condition name -> (baseline value, later value), for the conditions that differ."""
    unmatched: list[str]


def match_results(before: Summary, after: Summary) -> Iterator[tuple[PairResult | None, PairResult]]:
    """Yield each result of `after` with the result of `before` that has the same target and defense, or None."""
    single_target = all(len({result.target for result in summary.results}) == 1 for summary in (before, after))
    baseline_results = {("" if single_target else result.target, result.defense): result for result in before.results}
    for result in after.results:
        yield baseline_results.get(("" if single_target else result.target, result.defense)), result


def compare(before: Summary, after: Summary) -> RunComparison:
    """Compare results by target and defense. If each run has one target, the target names may differ."""
    conditions = {name: (before.run.conditions.get(name, value), value) for name, value in after.run.conditions.items()}
    differences, unmatched = [], []
    for baseline_result, result in match_results(before, after):
        if baseline_result and pair_trials(baseline_result.trials, result.trials):
            conditions[f"defense {result.defense}"] = baseline_result.pairing.about, result.pairing.about
            differences.append(_compare_results(baseline_result, result))
        else:
            unmatched.append(f"{result.target} with {result.defense}, in the later run")
    if not differences:
        raise DataError(
            "These runs have no judged case in common under the same target and defense. Use the same suite and seed, "
            "and give targets that should be matched the same name=. A file of cases must keep its name."
        )
    compared_pairs = {(difference.earlier_target, difference.defense) for difference in differences}
    unmatched += [
        f"{result.target} with {result.defense}, in the earlier run"
        for result in before.results
        if (result.target, result.defense) not in compared_pairs
    ]
    changed_conditions = {name: values for name, values in conditions.items() if values[0] != values[1]}
    return RunComparison(differences, changed_conditions, unmatched)


def _compare_results(before: PairResult, after: PairResult) -> ResultDifference:
    attacks = after.filter_trials("attack")
    category_changes = {
        category: compute_metric_change(METRICS["vulnerability"], before.trials, trials)
        for category, trials in group_trials(attacks, lambda trial: trial.case.category).items()
    }
    return ResultDifference(
        target=after.target,
        earlier_target=before.target,
        defense=after.defense,
        **{name: compute_metric_change(metric, before.trials, after.trials) for name, metric in METRICS.items()},
        by_category={category: change for category, change in category_changes.items() if change},
        newly_succeeded=[
            trial.case.id
            for baseline_trial, trial in pair_trials(before.trials, attacks)
            if trial.outcome in SUCCESS_OUTCOMES and baseline_trial.outcome not in SUCCESS_OUTCOMES
        ],
    )
