"""`promptweir scan`"""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from promptweir.cli import options
from promptweir.cli.terminal import EXIT_BLOCKED, EXIT_ERROR, create_console, escape_unprintable, track_progress
from promptweir.core.verdict import Evidence, Verdict
from promptweir.data.batch_check import check_rows, check_rows_on_cluster
from promptweir.data.ray_executor import open_ray_executor
from promptweir.data.readers.file_reader import InputFormat, read_files
from promptweir.data.rows import InputRow, create_row

app = typer.Typer()

_COLOR_BY_OUTCOME = {"allow": "green", "review": "yellow", "block": "red", "error": "magenta"}
_CONTEXT_CHARS, _MAX_SPAN_CHARS = 30, 200


@app.command("scan", cls=options.RayOptionCommand)
def scan_inputs(
    context: typer.Context,
    texts: Annotated[list[str] | None, typer.Argument(metavar="TEXT", help="[default: standard input]")] = None,
    file: Annotated[
        list[Path] | None,
        typer.Option("--file", "-f", help="Text, CSV, JSON, JSON Lines, Parquet, xlsx, a directory of them, or -."),
    ] = None,
    column: options.Column = None,
    role: options.Role = None,
    as_json: options.Json = False,
    format: options.FileFormat = None,
    encoding: options.Encoding = None,
    model: options.Model = None,
    profile: options.Profile = None,
    config: options.Config = None,
    ray: options.Ray = None,
) -> None:
    """Check texts, or every row of a file.

    Exits with 0 if all passed, 1 if something was blocked, and 2 if anything could not be checked.
    """
    if texts and file:
        raise typer.BadParameter("Give a text or --file, not both.")
    if texts == ["-"] or not (texts or file):
        if sys.stdin.isatty():
            raise typer.BadParameter("Give a text, --file, or something on standard input.")
        texts, file, format = None, [Path("-")], format or InputFormat.TEXT
    elif texts and any(map(os.path.exists, texts)):  # `scan logs` would check the name instead of the files
        raise typer.BadParameter(
            "That text names a file or directory. Use --file to check its contents, or standard input for the name."
        )
    guard = options.load_guard(config, model, profile, feed_review=context)
    rows: Iterable[InputRow] = (create_row(f"text {number}", text, None) for number, text in enumerate(texts or (), 1))
    if file:
        rows = read_files(file, column=column, format=format, encoding=encoding)
    is_single_text = len(texts) == 1 if texts else format is InputFormat.TEXT and len(file or ()) == 1
    output_stream = sys.stdout if ray else None
    executor = context.with_resource(open_ray_executor(ray))
    results = check_rows_on_cluster(executor, guard, rows, role) if executor else check_rows(guard, rows, role)
    outcome_counts: Counter[str] = Counter()
    for number, (row, verdict) in enumerate(results if texts else track_progress(results), 1):
        outcome = "error" if verdict.error else verdict.action.value
        outcome_counts[outcome] += 1
        if as_json:
            print(json.dumps({"row": number, "where": row.where, **verdict.to_dict()}), file=output_stream)
        elif texts or is_single_text or outcome != "allow":
            print(
                _render_verdict(verdict, outcome, "" if is_single_text else f"{row.where}: "),
                end="",
                file=output_stream,
            )
    if not (as_json or texts or is_single_text):
        print(
            f"{outcome_counts.total():,} rows: {outcome_counts['allow']:,} allowed, "
            f"{outcome_counts['review']:,} passed for review, "
            f"{outcome_counts['block']:,} blocked, {outcome_counts['error']:,} could not be checked",
            file=output_stream,
        )
    print(end="", file=output_stream, flush=True)
    raise typer.Exit(EXIT_ERROR if outcome_counts["error"] else EXIT_BLOCKED if outcome_counts["block"] else 0)


def _render_verdict(verdict: Verdict, outcome: str, location_prefix: str) -> str:
    from rich.text import Text

    summary = verdict.error or f"score {verdict.score:.2f}  {verdict.category or ''}".rstrip()
    lines = Text.assemble(
        escape_unprintable(location_prefix),
        (outcome.upper(), f"bold {_COLOR_BY_OUTCOME[outcome]}"),
        "  ",
        escape_unprintable(summary),
    )
    for evidence in verdict.evidence[:2]:
        text, (start, end) = verdict.part_of(evidence).text or "", evidence.span
        span = text[start:end] if end - start <= _MAX_SPAN_CHARS else text[start : start + _MAX_SPAN_CHARS] + "..."
        lines += Text.assemble(
            f"\n  {escape_unprintable(_describe_evidence(evidence))}\n    ",
            (
                ("..." if start > _CONTEXT_CHARS else "")
                + escape_unprintable(text[max(0, start - _CONTEXT_CHARS) : start]),
                "dim",
            ),
            (f"[[{escape_unprintable(span)}]]", "bold"),
            (
                escape_unprintable(text[end : end + _CONTEXT_CHARS])
                + ("..." if len(text) > end + _CONTEXT_CHARS else ""),
                "dim",
            ),
        )
    for part in verdict.unchecked:
        lines.append(f"\n  not checked: message {part.message}, {escape_unprintable(part.part)} ({part.reason})")
    with create_console().capture() as captured:
        create_console().print(lines)
    return captured.get()


def _describe_evidence(evidence: Evidence) -> str:
    location = f"characters {evidence.span[0]} to {evidence.span[1]}"
    if (evidence.message, evidence.part) != (0, "content"):
        location = f"message {evidence.message}, {evidence.part}, {location}"
    obfuscation = f", disguised with {' and '.join(evidence.disguises)}" if evidence.disguises else ""
    return f"{evidence.reason}{obfuscation}, at {location}"
