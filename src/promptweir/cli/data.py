"""`promptweir data`"""

import json
from pathlib import Path
from typing import Annotated

import typer

from promptweir.cli.terminal import escape_unprintable, print_table
from promptweir.core.errors import DataError

app = typer.Typer()
commands = typer.Typer(no_args_is_help=True, help="Download published sets of prompts.")
app.add_typer(commands, name="data")

MirrorOption = Annotated[
    str | None, typer.Option(metavar="URL", help="Download published sets from URL/REPOSITORY/COMMIT/PATH, not GitHub.")
]
_OUTPUT_COLUMNS = ("text", "label", "family", "source", "group", "goal")


@commands.command("list")
def list_datasets() -> None:
    """Show the sets, with their licenses."""
    from promptweir.data.published import get_cached_path, load_catalog

    print_table(
        ("Name", "Contents", "License", "Cached"),
        (
            (entry.name, entry.description, entry.license, "yes" if get_cached_path(entry.name).exists() else "")
            for entry in load_catalog().values()
        ),
    )


@commands.command("pull")
def pull_datasets(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Names, or patterns such as 'guard-slm-*'.")],
    output_path: Annotated[
        Path | None, typer.Option("--out", help="Also write the rows, with text and label, to this .jsonl file.")
    ] = None,
    mirror: MirrorOption = None,
) -> None:
    """Download sets at their pinned commits, check their hashes and cache them. Many contain offensive text."""
    from promptweir.data.published import find_dataset_names, read_set

    selected_names = list(dict.fromkeys(name for pattern in names for name in find_dataset_names(pattern)))
    if output_path and (output_path.suffix != ".jsonl" or output_path.exists()):
        raise typer.BadParameter("--out must name a new file that ends in .jsonl.")
    for name in selected_names:
        download_dataset_with_status(name, mirror)
    if output_path:
        rows = [
            {key: row.fields[key] for key in _OUTPUT_COLUMNS}
            for name in selected_names
            for row in read_set(name, mirror=mirror)
        ]
        try:
            output_path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
        except OSError as error:
            raise DataError(f"Cannot write {output_path}: {error.strerror}.") from None
        print(f"Wrote {len(rows):,} rows to {escape_unprintable(str(output_path))}.")


def download_dataset_with_status(name: str, mirror: str | None) -> None:
    from promptweir.data import published

    entry = published.load_catalog()[name]
    print(f"{name}: license {entry.license}, from github.com/{entry.repository} at {entry.commit[:7]}", flush=True)
    print(f"  {escape_unprintable(str(published.download_dataset(name, mirror=mirror)))}")
