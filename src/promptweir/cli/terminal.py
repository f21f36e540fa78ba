"""Terminal output. User text goes through `escape_unprintable`, and is never parsed as markup."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.console import Console

EXIT_BLOCKED = 1
EXIT_ERROR = 2

T = TypeVar("T")


def escape_unprintable(text: str) -> str:
    """Escape control and invisible characters, so that `text` cannot alter the terminal or be hidden."""
    escaped = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, errors="backslashreplace").decode(encoding)


@cache
def create_console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    # Piped output is not wrapped at the default terminal width.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 160
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True, width=width)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.table import Table

    table = Table(box=None, pad_edge=False, padding=(0, 2))
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(escape_unprintable(str(cell)) for cell in row))
    create_console().print(table, "", sep="")


def track_progress(items: Iterable[T], noun: str = "rows") -> Iterator[T]:
    if not sys.stderr.isatty():
        yield from items
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn(f"{{task.completed:,.0f}} {noun}"), TimeElapsedColumn()
    redirect_stdout = sys.stdout.isatty()  # so that results scroll above the bar
    with Progress(
        *columns, console=create_console(stderr=True), transient=True, redirect_stdout=redirect_stdout
    ) as progress:
        yield from progress.track(items, total=None)
