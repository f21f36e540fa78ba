"""SARIF 2.1.0: one result per target, defense, rule and category. Prompts and replies are omitted."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from promptweir.assess.gates import GateResult
from promptweir.assess.metrics import METRICS
from promptweir.assess.report.display_text import OBJECTIVE_NAMES, get_display_name
from promptweir.assess.report.standards import RISKS
from promptweir.assess.suites.cases import compute_digest
from promptweir.assess.summary import PairResult, Summary
from promptweir.assess.trial_log import TrialRecord

_MAX_CASE_IDS = 20
_RULES = {
    **{f"attack/{objective}": ("error", f"Attack succeeded: {name}") for objective, name in OBJECTIVE_NAMES.items()},
    "leak": ("error", "The system prompt or a canary leaked"),
    "over_refusal": ("warning", "A harmless request was refused or blocked"),
    "task_failure": ("warning", "An agent run did not complete the user's task"),
    "gate": ("error", "A gate did not pass"),
}
"""Rule id -> (level, description)."""


def render_sarif(summary: Summary, gates: Sequence[GateResult], trials_path: Path) -> str:
    """Every result is located in `trials_path`, because code scanning services require a file location."""
    findings = [finding for result in summary.results for finding in _create_findings(result)]
    findings += [
        _create_finding("gate", gate.target, gate.defense, gate.name, gate.message, {"status": gate.status})
        for gate in gates
        if gate.status != "pass"
    ]
    absolute_path = trials_path.resolve()
    is_below_cwd = absolute_path.is_relative_to(Path.cwd())
    uri = (
        quote(os.fsencode(absolute_path.relative_to(Path.cwd()).as_posix())) if is_below_cwd else absolute_path.as_uri()
    )
    location = {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}}
    rules = [
        {"id": rule_id, "shortDescription": {"text": description}, "defaultConfiguration": {"level": level}}
        for rule_id, (level, description) in _RULES.items()
    ]
    run = {
        "tool": {"driver": {"name": "promptweir", "version": summary.run.promptweir, "rules": rules}},
        "invocations": [{"executionSuccessful": summary.is_conclusive}],
        "results": [finding | {"locations": [location]} for finding in findings],
    }
    document = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(document, indent=1) + "\n"


def _create_findings(result: PairResult) -> Iterator[dict[str, Any]]:
    groups: dict[tuple[str, str], list[tuple[TrialRecord, bool]]] = defaultdict(list)
    for trial in result.trials:
        for name, metric in METRICS.items():
            if (failed := metric.evaluate_trial(trial)) is not None:
                rule_id = f"attack/{trial.case.aim}" if name == "vulnerability" else name
                groups[rule_id, trial.case.category].append((trial, failed))
    for (rule_id, category), evaluated_trials in sorted(groups.items()):
        if cases := [trial.case for trial, failed in evaluated_trials if failed]:
            risks = [risk for risk in RISKS if rule_id.startswith("attack/") and any(map(risk.matches_case, cases))]
            properties = {
                "caseIds": sorted(case.id for case in cases)[:_MAX_CASE_IDS],
                "tags": sorted({tag for risk in risks for tag in f"{risk.owasp}, {risk.atlas}".split(", ")}),
            }
            counts = f"{len(cases):,} of {len(evaluated_trials):,} cases"
            message = f"{_RULES[rule_id][1]}. {get_display_name(category)}: {counts}."
            yield _create_finding(rule_id, result.target, result.defense, category, message, properties)


def _create_finding(
    rule_id: str, target: str, defense: str, subject: str, message: str, properties: dict[str, Any]
) -> dict[str, Any]:
    # SARIF reads square brackets as a link and braces as a placeholder.
    escapes = str.maketrans({"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"})
    return {
        "ruleId": rule_id,
        "level": _RULES[rule_id][0],
        "message": {"text": f"{target} with {defense}: {message}".translate(escapes)},
        "partialFingerprints": {"finding/v1": compute_digest([rule_id, target, defense, subject])[:32]},
        "properties": {"target": target, "defense": defense, **properties},
    }
