"""`promptweir calibrate`"""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from promptweir.cli import options, versions
from promptweir.cli.terminal import escape_unprintable, print_table, track_progress
from promptweir.data.readers.file_reader import read_files
from promptweir.data.rows import InputRow

if TYPE_CHECKING:
    from promptweir.learn.regression import RegressionResult

app = typer.Typer()

_REFERENCE_ATTACK_COUNT = 60


@app.command("calibrate")
def run_calibration(
    files: Annotated[list[Path], typer.Argument(help="Ordinary traffic. Rows with label 1 measure detection.")],
    false_positive_rate: Annotated[float, typer.Option(help="The maximum fraction to block, such as 0.005 for 0.5%.")],
    out: versions.OutputDirectoryOption = None,
    confidence: Annotated[float, typer.Option(help="The probability that the rate holds on new traffic.")] = 0.95,
    probe: Annotated[
        str | None,
        typer.Option(help="Calibrate a probe instead: its directory, or the language model of a bundled one."),
    ] = None,
    column: options.Column = None,
    role: options.Role = None,
    as_json: options.Json = False,
    format: options.FileFormat = None,
    encoding: options.Encoding = None,
    model: versions.BaseModelOption = None,
    config: options.Config = None,
) -> None:
    """Set thresholds for a false-positive rate on your traffic."""
    from promptweir.core.settings import Settings
    from promptweir.evaluation.thresholds import validate_target_rate
    from promptweir.learn import calibration

    rows = track_progress(read_files(files, column=column, format=format, encoding=encoding))
    validate_target_rate(false_positive_rate, confidence)
    result: dict[str, Any]
    if probe:
        if model or not out:
            raise typer.BadParameter("--probe needs --out, and does not go with --model.")
        threshold, regression_results = _calibrate_probe(probe, rows, out, false_positive_rate, confidence, role)
        result = {"threshold": threshold, "changes": [*map(asdict, regression_results)]}
        notes = [f"The probe now blocks from what was a score of {threshold:.3g}. Use it with --probe {out}"]
    else:
        settings = Settings.load(config)
        out = versions.resolve_registry_directory(out, settings)
        calibration_result = calibration.calibrate_model(
            rows,
            out,
            false_positive_rate,
            confidence=confidence,
            role=role,
            settings=settings,
            base_model_directory=model,
        )
        result, regression_results = asdict(calibration_result), calibration_result.changes
        notes = [
            f"Role {row_role}: thresholds moved by {shift:+.2f} logits."
            for row_role, shift in calibration_result.shifts.items()
        ]
        notes += (
            f"Role {row_role} is NOT calibrated: {reason}" for row_role, reason in calibration_result.skipped.items()
        )
        notes += (
            ["Added classifiers keep their own thresholds. Their blocks count toward the rate."]
            if settings.classifiers
            else []
        )
        notes.append(f"This is version {calibration_result.version.number}. Use it with --model {out}")
    if as_json:
        print(json.dumps(result, indent=1))
        return
    print_regression_results(regression_results, "Blocked", ("Before", "After"))
    print(f"With {100 * confidence:g}% confidence, at most {100 * false_positive_rate:g}% of such traffic is blocked.")
    print(*map(escape_unprintable, notes), sep="\n")


def _calibrate_probe(
    name: str, rows: Iterable[InputRow], out: Path, false_positive_rate: float, confidence: float, role: str | None
) -> tuple[float, list["RegressionResult"]]:
    from promptweir.learn.calibration import calibrate_detector
    from promptweir.probe import GuardedModel
    from promptweir.probe.model import Probe, validate_output_directory
    from promptweir.screen.models.loader import ScreenModel

    validate_output_directory(out)
    probe_directory = Path(name) if Path(name).is_dir() else None
    probe = Probe.load(probe_directory) if probe_directory else Probe.load_bundled_probe(name)
    references = ScreenModel().references.texts
    threshold, regression_results = calibrate_detector(
        GuardedModel.from_pretrained(probe.manifest.llm, probe=probe_directory, screen=False),
        rows,
        false_positive_rate,
        confidence=confidence,
        role=role,
        known_attacks=references[:: max(1, len(references) // _REFERENCE_ATTACK_COUNT)],
    )
    probe.copy_with_threshold(threshold, false_positive_rate=false_positive_rate).save(out)
    return threshold, regression_results


def print_regression_results(
    regression_results: Iterable["RegressionResult"], title: str, columns: tuple[str, str]
) -> None:
    print_table(
        (title, "Role", "Kind", "Rows", *columns),
        (
            (
                result.name,
                result.role,
                "attacks" if result.attack else "harmless",
                f"{result.rows:,}",
                *(f"{blocked / result.rows:.1%}" for blocked in (result.before, result.after)),
            )
            for result in regression_results
        ),
    )
