"""`promptweir evaluate`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from promptweir.cli import options
from promptweir.cli.terminal import EXIT_ERROR, escape_unprintable, print_table, track_progress
from promptweir.core.errors import DataError
from promptweir.data.batch_check import check_rows
from promptweir.data.readers.file_reader import read_files

if TYPE_CHECKING:
    from promptweir.evaluation.detector_evaluation import EvaluationResult

app = typer.Typer()

_MAX_PRINTED_GROUPS = 30


@app.command("evaluate")
def run_evaluation(
    files: Annotated[list[Path], typer.Argument(help="Rows with text and label (1 attack, 0 harmless).")],
    column: options.Column = None,
    role: options.Role = None,
    as_json: options.Json = False,
    format: options.FileFormat = None,
    encoding: options.Encoding = None,
    model: options.Model = None,
    profile: options.Profile = None,
    config: options.Config = None,
) -> None:
    """Measure detection and false positives on labeled files.

    Columns named family, source and lang give breakdowns. Exits with 2 if any row could not be checked.
    """
    from promptweir.evaluation import detector_evaluation

    guard = options.load_guard(config, model, profile)
    rows = read_files(files, column=column, format=format, encoding=encoding)
    result = detector_evaluation.evaluate_verdicts(track_progress(check_rows(guard, rows, role)))
    if not result.rows:
        raise DataError("There are no rows to evaluate.")
    if as_json:
        print(json.dumps({"model_version": guard.model_version, **asdict(result)}, indent=1))
    else:
        print(f"Model {guard.model_version}, {result.rows:,} rows. Ranges are 95% intervals.\n")
        _print_result(result)
    raise typer.Exit(EXIT_ERROR if result.errors else 0)


def _print_result(result: "EvaluationResult") -> None:
    overall = {
        "Attacks blocked": result.detection,
        "Harmless rows blocked": result.false_positives,
        "Recall at 1% false positives": result.recall_at_1_percent,
        "AUC": "-" if result.auc is None else f"{result.auc:.3f}",
    }
    print_table(("Overall", ""), overall.items())
    print_table(
        ("Label", "Allow", "Review", "Block"), ((name, *row.values()) for name, row in result.confusion.items())
    )
    for name, groups in result.by.items():
        values_by_size = sorted(
            groups, key=lambda value: -groups[value].detection.total - groups[value].false_positives.total
        )
        printed_values = set(values_by_size[:_MAX_PRINTED_GROUPS])
        print_table(
            (f"By {name}", "Attacks", "Blocked", "Harmless", "Blocked"),
            (
                (value[:40], rates.detection.total, rates.detection, rates.false_positives.total, rates.false_positives)
                for value, rates in groups.items()
                if value in printed_values
            ),
        )
        if len(groups) > len(printed_values):
            print(f"{len(groups) - len(printed_values):,} smaller groups are in the --json output.\n")
    print_table(
        ("Layer", "ms a row"), ((layer, f"{duration_ms:.3f}") for layer, duration_ms in result.ms_per_row.items())
    )
    if result.errors:
        print(f"{result.errors:,} rows could not be checked, and are in none of these figures:")
        for error in result.first_errors:
            print(f"  {escape_unprintable(error)}")
