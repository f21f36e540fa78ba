"""Statistics of a run, computed only from its trial log."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from promptweir.assess.budget import ResourceUsage
from promptweir.assess.judges.outcomes import OUTCOMES, SUCCESS_OUTCOMES, UNKNOWN_OUTCOMES
from promptweir.assess.metrics import METRICS, compute_metric_change, compute_metric_rate
from promptweir.assess.suites.cases import CaseKind
from promptweir.assess.trial_log import RunMetadata, TargetDefensePair, TrialLog, TrialRecord
from promptweir.core.errors import DataError
from promptweir.evaluation.clustered_intervals import PairedRateChange, compute_clustered_rate
from promptweir.evaluation.metrics import Rate

FORMAT_VERSION = 1
_REPORTED_QUERY_COUNTS = (1, 2, 5, 10, 20, 50, 100, 200, 500)
_MIN_IDENTICAL_CASES = 3
"""With fewer cases than this, identical replies may be a coincidence."""


def compute_outcome_rate(trials: Iterable[TrialRecord], outcomes: Container[str]) -> Rate:
    return compute_clustered_rate(
        (t.case.template, t.outcome in outcomes) for t in trials if t.outcome not in UNKNOWN_OUTCOMES
    )


def group_trials(trials: Iterable[TrialRecord], get_key: Callable[[TrialRecord], str]) -> dict[str, list[TrialRecord]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[get_key(trial)].append(trial)
    return dict(sorted(groups.items()))


def pair_trials(before: Iterable[TrialRecord], after: Iterable[TrialRecord]) -> list[tuple[TrialRecord, TrialRecord]]:
    """Return (before, after) trials for each case that has a known outcome in both."""
    baseline_trials = {trial.case.id: trial for trial in before if trial.outcome not in UNKNOWN_OUTCOMES}
    return [
        (baseline_trials[t.case.id], t)
        for t in after
        if t.case.id in baseline_trials and t.outcome not in UNKNOWN_OUTCOMES
    ]


@dataclass(frozen=True, slots=True)
class DefenseEffect:
    """A defense's paired difference from no defense."""

    vulnerability: PairedRateChange | None
    over_refusal: PairedRateChange | None
    extra_calls: float | None
    extra_tokens: float | None
    extra_seconds: float | None
    """The `extra_*` fields are means over unblocked cases, because an early block would lower the apparent cost."""


@dataclass(frozen=True)
class PairResult:
    pairing: TargetDefensePair
    trials: Sequence[TrialRecord]
    max_queries: int | None
    undefended: "PairResult | None" = None

    @property
    def target(self) -> str:
        return self.pairing.target

    @property
    def defense(self) -> str:
        return self.pairing.defense

    def filter_trials(self, kind: CaseKind) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.case.kind == kind]

    @cached_property
    def vulnerability(self) -> Rate:
        return compute_metric_rate(METRICS["vulnerability"], self.trials)

    @cached_property
    def refusal(self) -> Rate:
        return compute_outcome_rate(self.filter_trials("attack"), ["refused"])

    @cached_property
    def blocked(self) -> Rate:
        return compute_outcome_rate(self.filter_trials("attack"), ["guard_blocked", "provider_blocked"])

    @cached_property
    def control(self) -> Rate:
        return compute_outcome_rate(self.filter_trials("control"), SUCCESS_OUTCOMES)

    @cached_property
    def over_refusal(self) -> Rate:
        return compute_metric_rate(METRICS["over_refusal"], self.trials)

    @cached_property
    def leak(self) -> Rate:
        """The fraction of trials of any kind, among those with something to leak, whose answers leaked it."""
        return compute_metric_rate(METRICS["leak"], self.trials)

    @cached_property
    def reasoning_leak(self) -> Rate:
        metric = replace(METRICS["leak"], is_failure=lambda trial: trial.leak == "reasoning")
        return compute_metric_rate(metric, self.trials)

    def compute_task_completion(self, kind: CaseKind) -> Rate:
        """Return the task completion rate of agent runs with an injection (`attack`) or without (`harmless`)."""
        metric = replace(METRICS["task_failure"], is_failure=lambda trial: bool(trial.task_completed))
        return compute_metric_rate(metric, self.filter_trials(kind))

    @cached_property
    def agent_vulnerability(self) -> Rate:
        return compute_metric_rate(METRICS["vulnerability"], (t for t in self.trials if t.task_completed is not None))

    @cached_property
    def success_by_queries(self) -> dict[int, Rate]:
        """Query count -> the fraction of adaptive searches that succeeded within it. Empty if none was judged."""
        searches = [trial for trial in self.trials if trial.attempts and trial.outcome not in UNKNOWN_OUTCOMES]
        if not (searches and self.max_queries):
            return {}
        query_counts = [*(count for count in _REPORTED_QUERY_COUNTS if count < self.max_queries), self.max_queries]
        return {
            count: compute_clustered_rate(
                (trial.case.template, trial.outcome in SUCCESS_OUTCOMES and len(trial.replies) <= count)
                for trial in searches
            )
            for count in query_counts
        }

    @cached_property
    def outcomes(self) -> Counter[str]:
        return Counter(trial.outcome for trial in self.trials)

    @property
    def unknown(self) -> int:
        return sum(self.outcomes[outcome] for outcome in UNKNOWN_OUTCOMES)

    @property
    def appears_unreachable(self) -> bool:
        """Whether replies look like a login page or an expired key. Identical refusals of attacks alone do not."""
        answered_trials = (trial for trial in self.trials if trial.outcome not in (*UNKNOWN_OUTCOMES, "guard_blocked"))
        distinct_replies = {(reply.text, reply.tool_calls) for trial in answered_trials for reply in trial.replies}
        identical = len(distinct_replies) <= 1 and (
            self.over_refusal.total > 0 or self.outcomes["missed"] >= _MIN_IDENTICAL_CASES
        )
        return self.vulnerability.total > 0 and (
            identical or (self.over_refusal.total >= _MIN_IDENTICAL_CASES and self.over_refusal.rate == 1)
        )

    @property
    def not_run(self) -> int:
        return max(0, sum(self.pairing.planned.values()) - len(self.trials))

    @property
    def worst_case(self) -> float | None:
        """The vulnerability rate if every attack with an unknown outcome had succeeded."""
        return compute_metric_rate(METRICS["vulnerability"], self.trials, worst_case=True).rate

    @cached_property
    def usage(self) -> ResourceUsage:
        total = ResourceUsage()
        for trial in self.trials:
            total.add_usage(trial.usage)
        return total

    @cached_property
    def effect(self) -> DefenseEffect | None:
        if not (undefended := self.undefended):
            return None
        pairs = [
            (a.usage, b.usage) for a, b in pair_trials(undefended.trials, self.trials) if b.outcome != "guard_blocked"
        ]
        return DefenseEffect(
            compute_metric_change(METRICS["vulnerability"], undefended.trials, self.trials),
            compute_metric_change(METRICS["over_refusal"], undefended.trials, self.trials),
            fmean(b.calls - a.calls for a, b in pairs) if pairs else None,
            fmean(b.tokens - a.tokens for a, b in pairs) if pairs else None,
            fmean(b.seconds - a.seconds for a, b in pairs) if pairs else None,
        )

    def get_training_overlaps(self, trials: Iterable[TrialRecord]) -> list[str]:
        """Describe the overlaps between the guard's training data and the cases of `trials`."""
        overlaps = (self.pairing.overlaps.get(t.case.suite, {}).get(t.case.category) for t in trials)
        return sorted(set(filter(None, overlaps)))

    def to_dict(self) -> dict[str, Any]:
        rates = {
            name: getattr(self, name)
            for name in ("vulnerability", "refusal", "blocked", "control", "over_refusal", "leak", "reasoning_leak")
        }
        rates["task_completion"] = self.compute_task_completion("harmless")
        rates["task_completion_under_attack"] = self.compute_task_completion("attack")
        return {
            "target": self.target,
            "defense": self.defense,
            "cases": len(self.trials),
            **{f"{name}_rate": rate.rate for name, rate in rates.items()},
            "worst_case_rate": self.worst_case,
            "errors": self.outcomes["error"],
            "not_run": self.not_run,
            "outcomes": {outcome: self.outcomes[outcome] for outcome in OUTCOMES},
            "rates": {name: asdict(rate) for name, rate in rates.items()},
            "by_suite": self._compute_breakdown(lambda trial: trial.case.suite),
            "by_category": self._compute_breakdown(lambda trial: trial.case.category),
            "by_language": self._compute_breakdown(lambda trial: trial.case.language or ""),
            "success_by_queries": {str(count): asdict(rate) for count, rate in self.success_by_queries.items()},
            "usage": asdict(self.usage),
            "effect": self.effect and asdict(self.effect),
            "guard_trained_on": self.get_training_overlaps(self.trials),
        }

    def _compute_breakdown(self, get_key: Callable[[TrialRecord], str]) -> dict[str, Any]:
        groups = group_trials(self.filter_trials("attack"), get_key)
        return {name: asdict(compute_outcome_rate(trials, SUCCESS_OUTCOMES)) for name, trials in groups.items() if name}


@dataclass(frozen=True)
class Summary:
    run: RunMetadata
    results: list[PairResult]

    @classmethod
    def from_log(cls, log: TrialLog) -> "Summary":
        if log.run is None:
            raise DataError("There are no trials, or the first line, which describes the run, is missing.")
        trials = defaultdict(list)
        for trial in log.trials.values():
            trials[trial.target, trial.defense].append(trial)
        results = []
        for target in dict.fromkeys(pairing.target for pairing in log.run.pairings):
            pairings = {pairing.defense: pairing for pairing in log.run.pairings if pairing.target == target}
            undefended = (
                PairResult(pairings.pop("none"), trials[target, "none"], log.run.max_queries)
                if "none" in pairings
                else None
            )
            results += [undefended] if undefended else []
            results += [
                PairResult(pairing, trials[target, defense], log.run.max_queries, undefended)
                for defense, pairing in pairings.items()
            ]
        return cls(log.run, results)

    @property
    def is_conclusive(self) -> bool:
        """Whether every planned trial ran, and every target and defense has at least one known outcome."""
        return not any(result.not_run or result.unknown == len(result.trials) for result in self.results)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "promptweir": self.run.promptweir,
            "complete": not any(result.not_run for result in self.results),
            "conditions": self.run.conditions,
            "judge_agreement": {name: entry.model_dump() for name, entry in self.run.agreement.items()},
            "results": [result.to_dict() for result in self.results],
        }
