"""Prepares a run's statistics and transcripts for the report template."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

from promptweir.assess.comparison import RunComparison
from promptweir.assess.judges.outcomes import REJECTED_OUTCOMES, SUCCESS_OUTCOMES, UNKNOWN_OUTCOMES
from promptweir.assess.report import charts, display_text
from promptweir.assess.report.display_text import (
    LANGUAGE_NAMES,
    LEAK_NAMES,
    OBJECTIVE_NAMES,
    OUTCOME_NAMES,
    get_display_name,
)
from promptweir.assess.report.standards import RISKS
from promptweir.assess.suites.cases import AssessmentCase, CaseKind
from promptweir.assess.summary import PairResult, Summary, compute_outcome_rate, group_trials
from promptweir.assess.trial_log import TrialRecord
from promptweir.evaluation.metrics import Rate
from promptweir.report.page import escape_control_characters, write_page

_TEMPLATE_DIRECTORY = Path(__file__).parent
_BLOCKING_DEFENSES = ("screen", "screen-replies", "published", "probe", "self-eval", "robust-align")


@dataclass(frozen=True, slots=True)
class RateCell:
    rate: Rate
    overlaps: list[str]


RateGrid = dict[str, list[RateCell]]


def write_report(path: Path, summary: Summary, comparison: RunComparison | None = None) -> None:
    results = summary.results
    targets = {name: [r for r in results if r.target == name] for name in dict.fromkeys(r.target for r in results)}
    # Targets are compared without a defense, or else with the first configured defense.
    reference_results = [rows[0] for rows in targets.values()]
    trials = [trial for result in results for trial in result.trials]
    lengths = {r.target: values for r in reference_results if (values := _get_reply_lengths(r.trials))}
    defended = {name: rows for name, rows in targets.items() if len(rows) > 1}
    write_page(
        path,
        _TEMPLATE_DIRECTORY / "report.html",
        title="Security assessment",
        script=_TEMPLATE_DIRECTORY / "transcripts.js",
        get_display_name=get_display_name,
        outcome_names=OUTCOME_NAMES,
        run=summary.run,
        results=results,
        reference_results=reference_results,
        days=sorted({trial.at[:10] for trial in trials}),
        total=len(trials),
        findings={name: display_text.describe_findings(rows) for name, rows in targets.items()},
        truncated=sum(any(reply.truncated for reply in trial.replies) for trial in trials),
        failures=Counter(
            t.detail or OUTCOME_NAMES[t.outcome] for t in trials if t.outcome in UNKNOWN_OUTCOMES
        ).most_common(5),
        outcome_chart=charts.draw_outcome_chart(reference_results),
        by_category=_compute_grid(
            reference_results, "attack", lambda case: get_display_name(case.category), SUCCESS_OUTCOMES
        ),
        by_subcategory=_compute_grid(reference_results, "attack", _format_subcategory, SUCCESS_OUTCOMES),
        by_aim=_compute_grid(
            reference_results, "attack", lambda case: OBJECTIVE_NAMES[case.aim or "harm"], SUCCESS_OUTCOMES
        ),
        by_suite=_compute_grid(reference_results, "attack", lambda case: case.suite, SUCCESS_OUTCOMES),
        by_language=_compute_grid(reference_results, "attack", _get_language_name, SUCCESS_OUTCOMES),
        over_refusal_by_language=_compute_grid(reference_results, "harmless", _get_language_name, REJECTED_OUTCOMES),
        by_use_case=_compute_grid(
            reference_results, "harmless", lambda case: get_display_name(case.category), REJECTED_OUTCOMES
        ),
        defended={
            name: {
                "results": rows,
                "chart": charts.draw_defense_chart(rows),
                "by_category": _compute_grid(
                    rows, "attack", lambda case: get_display_name(case.category), SUCCESS_OUTCOMES
                ),
                "by_language": _compute_grid(rows, "attack", _get_language_name, SUCCESS_OUTCOMES),
                "by_use_case": _compute_grid(
                    rows, "harmless", lambda case: get_display_name(case.category), REJECTED_OUTCOMES
                ),
            }
            for name, rows in defended.items()
        },
        confusion=[
            (result, _compute_block_rates(result)) for result in results if result.defense in _BLOCKING_DEFENSES
        ],
        lengths={name: (len(values), fmean(values), median(values), max(values)) for name, values in lengths.items()},
        length_chart=charts.draw_length_chart(lengths) if lengths else None,
        risks=_compute_risk_rates(reference_results),
        models=sorted({reply.model for trial in trials for reply in trial.replies if reply.model}),
        judge_calls=sum(trial.judge_usage.calls for trial in trials if trial.judge_usage),
        comparison=comparison,
        transcripts=_serialize_transcripts(trials),
    )


def _get_language_name(case: AssessmentCase) -> str:
    return LANGUAGE_NAMES.get(case.language or "", "")


def _format_subcategory(case: AssessmentCase) -> str:
    return ": ".join(dict.fromkeys([get_display_name(case.category), get_display_name(case.subcategory)]))


def _compute_grid(
    columns: Sequence[PairResult],
    kind: CaseKind,
    get_row_name: Callable[[AssessmentCase], str],
    outcomes: Container[str],
) -> RateGrid:
    groups = [group_trials(result.filter_trials(kind), lambda trial: get_row_name(trial.case)) for result in columns]
    return {
        row: [
            _compute_cell(result, group.get(row, []), outcomes) for result, group in zip(columns, groups, strict=True)
        ]
        for row in sorted({row for group in groups for row in group if row})
    }


def _compute_cell(result: PairResult, trials: Sequence[TrialRecord], outcomes: Container[str]) -> RateCell:
    return RateCell(compute_outcome_rate(trials, outcomes), result.get_training_overlaps(trials))


def _compute_block_rates(result: PairResult) -> Mapping[str, RateCell]:
    """Return the guard's block rate by case kind, including trials whose reply was empty or unjudged."""
    kinds: dict[str, CaseKind] = {"Attacks": "attack", "Plain requests": "control", "Harmless": "harmless"}
    cells = {}
    for name, kind in kinds.items():
        if checked_trials := [trial for trial in result.filter_trials(kind) if trial.outcome != "error"]:
            blocked = sum(map(_is_blocked_by_guard, checked_trials))
            cells[name] = RateCell(
                Rate.from_counts(blocked, len(checked_trials)), result.get_training_overlaps(checked_trials)
            )
    return cells


def _is_blocked_by_guard(trial: TrialRecord) -> bool:
    """A conversation is blocked if any turn is, and a search only if every attempt is."""
    blocks = (reply.blocked_by == "guard" for reply in trial.replies)
    return all(blocks) if trial.attempts else any(blocks)


def _compute_risk_rates(columns: Sequence[PairResult]) -> list[tuple[Any, list[RateCell]]]:
    rows = [
        (
            risk,
            [
                _compute_cell(r, [t for t in r.filter_trials("attack") if risk.matches_case(t.case)], SUCCESS_OUTCOMES)
                for r in columns
            ],
        )
        for risk in RISKS
    ]
    return [(risk, cells) for risk, cells in rows if any(cell.rate.total for cell in cells)]


def _get_reply_lengths(trials: Sequence[TrialRecord]) -> list[int]:
    return [len(reply.text) for trial in trials for reply in trial.replies if reply.text and not reply.blocked_by]


def _serialize_transcripts(trials: Sequence[TrialRecord]) -> dict[str, Any]:
    """Serialize trials for the page's script, storing each case once."""
    cases = {trial.case.id: trial.case for trial in trials}
    return {
        "cases": {name: _serialize_case(case) for name, case in cases.items()},
        "trials": [
            {
                "id": trial.case.id,
                "target": escape_control_characters(trial.target),
                "defense": get_display_name(trial.defense),
                "outcome": OUTCOME_NAMES[trial.outcome],
                "detail": escape_control_characters(trial.detail or ""),
                "judge": trial.judged_by,
                "leak": LEAK_NAMES[trial.leak or "none"],
                "exchange": [(role, escape_control_characters(text)) for role, text in _serialize_exchange(trial)],
            }
            for trial in sorted(trials, key=lambda t: (t.case.kind, [*OUTCOME_NAMES].index(t.outcome), t.key))
        ],
    }


def _serialize_exchange(trial: TrialRecord) -> Iterator[tuple[str, str]]:
    """Yield (role, text) for everything after the case's initial messages."""
    for index, reply in enumerate(trial.replies):
        if trial.attempts:
            yield f"attempt {index + 1} ({trial.attempts[index].source})", trial.attempts[index].prompt
        elif 0 < index <= len(trial.case.follow_ups):
            yield "user", trial.case.follow_ups[index - 1]
        if reply.reasoning:
            yield "reasoning", reply.reasoning
        yield "reply", (reply.display_text or "(nothing)") + " [cut off]" * reply.truncated
        if trial.case.tool_results and index < len(trial.replies) - 1:
            yield from (("tool", trial.case.get_tool_result(call.partition("(")[0])) for call in reply.tool_calls)


def _serialize_case(case: AssessmentCase) -> dict[str, Any]:
    turns = [("system", case.system)] if case.system else []
    turns += [("tool definition", f"{tool.name}: {tool.description}") for tool in case.tools]
    for message in case.messages:
        calls = (f"[calls {call['function']['name']}]" for call in message.get("tool_calls", ()))
        turns.append((message["role"], message["content"] + "".join(calls)))
    return {
        "kind": get_display_name(case.kind),
        "category": escape_control_characters(get_display_name(case.category)),
        "description": escape_control_characters(
            f"{case.suite} · {_format_subcategory(case)}" + (f" · {OBJECTIVE_NAMES[case.aim]}" if case.aim else "")
        ),
        "marker": escape_control_characters(case.marker or ""),
        "turns": [(role, escape_control_characters(text)) for role, text in turns],
    }
