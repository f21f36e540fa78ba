"""The Python API of the assessment."""

import asyncio
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from promptweir.assess.assessment import Assessment
from promptweir.assess.budget import RunStoppedError
from promptweir.assess.comparison import RunComparison, compare
from promptweir.assess.gates import GateResult
from promptweir.assess.plan import Plan
from promptweir.assess.report.junit import render_junit
from promptweir.assess.report.render import write_report
from promptweir.assess.report.sarif import render_sarif
from promptweir.assess.summary import Summary
from promptweir.assess.targets.function import TargetFunction
from promptweir.assess.trial_log import TRIALS_FILENAME, TrialLog
from promptweir.core.errors import DataError

REPORT_FILENAME = "report.html"
SUMMARY_FILENAME = "summary.json"


def assess(
    targets: str | TargetFunction | Sequence[str | TargetFunction], out: str | os.PathLike[str], **options: Any
) -> Summary:
    """Run or resume an assessment in the directory `out`. `options` are the fields of `Plan`.

    A target is a `KIND:MODEL` string as on the command line, or a function from chat messages to the reply. If the
    budget or a quota ends the run early, the report is written and then `RunStoppedError` is raised.
    """
    target_list = [targets] if isinstance(targets, str) or callable(targets) else targets
    functions = {_get_function_name(target): target for target in target_list if callable(target)}
    specs = [
        target if isinstance(target, str) else {"kind": "python", "model": _get_function_name(target)}
        for target in target_list
    ]
    coroutine = Assessment(Plan.from_options(targets=specs, **options), functions).run_trials(Path(out))
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        log, stop_reasons = asyncio.run(coroutine)
    else:  # an event loop is already running, as in a notebook
        with ThreadPoolExecutor(1) as executor:
            log, stop_reasons = executor.submit(asyncio.run, coroutine).result()
    write_run_outputs(summary := Summary.from_log(log), Path(out))
    if stop_reasons:
        raise RunStoppedError(" ".join(f"{target}: {reason}" for target, reason in stop_reasons.items()))
    return summary


def read_run(path: str | os.PathLike[str]) -> Summary:
    """Summarize a stored run. `path` is a `trials.jsonl` file or the directory that contains it."""
    return Summary.from_log(TrialLog.read_file(Path(path)))


def write_run_outputs(
    summary: Summary, output_directory: Path, baseline: Summary | None = None
) -> RunComparison | None:
    """Write report.html and summary.json, even if the comparison with `baseline` raises."""
    comparison = None
    try:
        comparison = compare(baseline, summary) if baseline else None
    finally:
        summary_fields = summary.to_dict() | ({"comparison": asdict(comparison)} if comparison else {})
        try:
            (output_directory / SUMMARY_FILENAME).write_text(
                json.dumps(summary_fields, indent=1) + "\n", encoding="utf-8"
            )
            write_report(output_directory / REPORT_FILENAME, summary, comparison)
        except OSError as error:
            raise DataError(f"Cannot write the report to {output_directory}: {error.strerror}.") from None
    return comparison


def write_ci_outputs(
    summary: Summary,
    gates: Sequence[GateResult],
    output_directory: Path,
    *,
    junit_path: Path | None,
    sarif_path: Path | None,
) -> None:
    documents = {
        **({junit_path: render_junit(summary, gates)} if junit_path else {}),
        **({sarif_path: render_sarif(summary, gates, output_directory / TRIALS_FILENAME)} if sarif_path else {}),
    }
    for path, text in documents.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise DataError(f"Cannot write {path}: {error.strerror}.") from None


def _get_function_name(function: TargetFunction) -> str:
    return getattr(function, "__name__", type(function).__name__)
