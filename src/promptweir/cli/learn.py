"""`promptweir learn`. Also registers the calibrate, versions and review commands."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from promptweir.cli import calibrate, options, review, versions
from promptweir.cli.terminal import EXIT_ERROR, escape_unprintable, track_progress
from promptweir.core.errors import SettingsError
from promptweir.data.readers.file_reader import read_files

if TYPE_CHECKING:
    from promptweir.core.settings import Settings
    from promptweir.learn.adapt import LearningResult

app = typer.Typer()
app.add_typer(calibrate.app)
app.add_typer(versions.app)
app.add_typer(review.app, name="review")

_MAX_PRINTED_NAMES = 5


@app.command("learn")
def run_learning(
    data: Annotated[
        list[Path] | None,
        typer.Option(help="Rows with text and label (1 attack, 0 harmless). [default: the review queue's labels]"),
    ] = None,
    out: versions.OutputDirectoryOption = None,
    column: options.Column = None,
    role: options.Role = None,
    as_json: options.Json = False,
    format: options.FileFormat = None,
    encoding: options.Encoding = None,
    model: versions.BaseModelOption = None,
    rebase: Annotated[
        bool, typer.Option("--rebase", help="Start from this release's bundled model, and learn the labels again.")
    ] = False,
    config: options.Config = None,
) -> None:
    """Adapt the guard to labeled examples.

    The new version is promoted only if it passes the regression set. If it does not, the exit code is 2.
    """
    from promptweir.core.settings import Settings
    from promptweir.learn import adapt
    from promptweir.learn.lessons import parse_examples
    from promptweir.screen.models.loader import BUNDLED_MODEL_DIRECTORY

    if rebase and model:
        raise typer.BadParameter("Give --rebase or --model, not both.")
    model = BUNDLED_MODEL_DIRECTORY if rebase else model
    settings = Settings.load(config)
    out = versions.resolve_registry_directory(out, settings)
    if data:
        rows = read_files(data, column=column, format=format, encoding=encoding)
        result = adapt.learn(parse_examples(rows, role, settings), out, settings=settings, base_model_directory=model)
    else:
        result = _learn_from_queue(out, settings, model)
    if as_json:
        print(json.dumps(asdict(result), indent=1))
    else:
        _print_result(result, out)
    raise typer.Exit(0 if result.passed else EXIT_ERROR)


def _learn_from_queue(out: Path, settings: "Settings", start: Path | None) -> "LearningResult":
    from promptweir.screen.guard import Guard

    if not settings.review.enabled:
        raise SettingsError("Give --data, or a --config whose [review] table names a queue.")
    with review.open_configured_queue(settings) as queue:
        from promptweir.store.teaching import learn_from_queue, rescore_pending_items

        result = learn_from_queue(queue, out, settings, base_model=start)
        assert result is not None
        if result.version:
            for _ in track_progress(
                rescore_pending_items(queue, Guard(out, settings=settings)), "waiting items scored again"
            ):
                pass
    return result


def _print_result(result: "LearningResult", out: Path) -> None:
    calibrate.print_regression_results(result.changes, "Regression set", ("Unadapted", "Candidate"))
    print(escape_unprintable(result.summary))
    if blocked_names := result.signed:
        names = ", ".join(blocked_names[:_MAX_PRINTED_NAMES]) + (
            " and more" if len(blocked_names) > _MAX_PRINTED_NAMES else ""
        )
        print(
            f"A signature, an added classifier or the `unchecked` setting blocks {len(blocked_names):,} of the "
            "harmless texts, and learning cannot change that: "
            f"{escape_unprintable(names)}. `promptweir scan` names the signature, and disabled_signatures turns it "
            "off. The allowlist exempts an exact text, and the service adds the queue's harmless labels to it."
        )
    if not result.passed:
        print(
            "Check the labels. If the cost is acceptable, raise review.max_lost_detection or max_new_false_positives."
        )
    elif result.version:
        directory = escape_unprintable(str(out))
        print(f"Use it with --model {directory}. To undo: promptweir rollback {directory}")
