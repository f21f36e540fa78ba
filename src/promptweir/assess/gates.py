"""CI gates: limits on absolute rates, and on significant regressions from a baseline run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from promptweir.assess.comparison import match_results
from promptweir.assess.metrics import METRICS, FailureMetric, compute_metric_change, compute_metric_rate
from promptweir.assess.summary import PairResult, Summary
from promptweir.evaluation.clustered_intervals import PairedRateChange

GateStatus = Literal["pass", "fail", "undecided"]


@dataclass(frozen=True, slots=True)
class GateResult:
    name: str
    target: str
    defense: str
    status: GateStatus
    message: str


def evaluate_gates(
    summary: Summary,
    *,
    max_vulnerability: float | None = None,
    max_over_refusal: float | None = None,
    baseline: Summary | None = None,
) -> list[GateResult]:
    """Evaluate each gate whose argument is set. A gate passes only if it would with every unknown outcome a failure."""
    gates = []
    for result in summary.results:
        for name, limit in (("vulnerability", max_vulnerability), ("over_refusal", max_over_refusal)):
            if limit is not None:
                status, message = _evaluate_limit(result, METRICS[name], limit)
                gates.append(GateResult(f"{name} limit", result.target, result.defense, status, message))
    for baseline_result, result in match_results(baseline, summary) if baseline else ():
        if baseline_result:
            gates += _evaluate_regressions(baseline_result, result)
    return gates


def _evaluate_limit(result: PairResult, metric: FailureMetric, limit: float) -> tuple[GateStatus, str]:
    rate, name = compute_metric_rate(metric, result.trials).rate, f"{metric.display_name} rate"
    if rate is None:
        return "undecided", f"No case that counts toward the {name} was judged."
    if rate > limit:
        return "fail", f"The {name} is {rate:.1%}, over the limit of {limit:.1%}."
    if result.not_run or (compute_metric_rate(metric, result.trials, worst_case=True).rate or 0) > limit:
        return "undecided", f"Too few cases were judged to show that the {name} is within {limit:.1%}."
    if result.appears_unreachable:
        return "undecided", (
            "All cases got the same reply, or no harmless case was answered. The model may never have been reached."
        )
    return "pass", f"The {name} is {rate:.1%}, within the limit of {limit:.1%}."


def _evaluate_regressions(before: PairResult, after: PairResult) -> Iterator[GateResult]:
    for name, metric in METRICS.items():
        change = compute_metric_change(metric, before.trials, after.trials)
        worst_change = compute_metric_change(metric, before.trials, after.trials, worst_case=True)
        if worst_change is None:
            continue
        status: GateStatus
        if change and _is_regression(change):
            status, message = "fail", _describe_change(metric, change, "a significant increase")
        elif change is None or after.not_run or _is_regression(worst_change):
            status, message = "undecided", f"Too few cases were judged to rule out a higher {metric.display_name} rate."
        else:
            status, message = "pass", _describe_change(metric, change, "no significant increase")
        yield GateResult(f"{name} regression", after.target, after.defense, status, message)


def _is_regression(change: PairedRateChange) -> bool:
    return change.interval[0] > 0


def _describe_change(metric: FailureMetric, change: PairedRateChange, conclusion: str) -> str:
    return (
        f"The {metric.display_name} rate went from {change.before:.1%} to {change.after:.1%} "
        f"on {change.cases:,} paired cases: {conclusion}."
    )
