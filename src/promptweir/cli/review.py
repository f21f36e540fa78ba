"""`promptweir review`: commands for the review queue."""

import getpass
import json
import sys
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from promptweir.cli import options
from promptweir.cli.terminal import escape_unprintable, print_table
from promptweir.core.errors import SettingsError
from promptweir.core.verdict import DEFAULT_POLICY_NAME

if TYPE_CHECKING:
    from promptweir.core.settings import Settings
    from promptweir.store.items import ReviewItem
    from promptweir.store.queue import ReviewQueue

app = typer.Typer(no_args_is_help=True, help="List, label, export and delete the items in the review queue.")

StatusOption = Annotated[
    Literal["waiting", "labeled", "attack", "harmless", "all"], typer.Option(help="Only items with this status.")
]
SearchOption = Annotated[
    str, typer.Option(help="Only items that contain this text. The id of a verdict or an item matches any status.")
]
_PREVIEW_CHARS = 200


def open_configured_queue(settings: "Settings") -> "ReviewQueue":
    """Open the queue, or raise `SettingsError` if `settings.review` is disabled."""
    from promptweir.store import open_queue

    if not settings.review.enabled:
        raise SettingsError("Review is disabled. Pass a --config file whose [review] table sets store_text = true.")
    return open_queue(settings)


def _open_queue_from_config(config: Path | None) -> "ReviewQueue":
    from promptweir.core.settings import Settings

    return open_configured_queue(Settings.load(config))


@app.command("status")
def print_status(as_json: options.Json = False, config: options.Config = None) -> None:
    """Count the items, and the verdicts of the last 24 hours. Expired items are deleted first."""
    with _open_queue_from_config(config) as queue:
        queue.delete_expired_rows()
        counts = queue.get_counts()
        daily_totals = sum(map(Counter, queue.get_traffic(time.time() - 86_400, 3600).values()), Counter[str]())
    item_counts = {name: value for name, value in asdict(counts).items() if name != "last_label"}
    verdict_counts = {name: daily_totals[name] for name in ("allow", "review", "block", "error", "dropped", "evicted")}
    if as_json:
        print(json.dumps({"items": item_counts, "last_day": verdict_counts}, indent=1))
    else:
        print_table(("Items", ""), item_counts.items())
        print_table(("Last 24 hours", ""), verdict_counts.items())


@app.command("list")
def list_items(
    status: StatusOption = "waiting",
    search: SearchOption = "",
    limit: Annotated[int, typer.Option(min=1, max=1000)] = 20,
    as_json: options.Json = False,
    config: options.Config = None,
) -> None:
    """List items. Waiting items are listed in review order."""
    with _open_queue_from_config(config) as queue:
        use_review_order = status == "waiting" and not search
        items = queue.next(limit) if use_review_order else queue.search_items(search, status, limit=limit)
        notice = None if items else queue.describe_missing_id(search)
    for item in items:
        print(json.dumps(asdict(item)) if as_json else _format_item(item, is_complete=bool(item.verdict_id)))
    if notice or not (items or as_json):
        print(notice or "No items.", file=sys.stderr if as_json else sys.stdout)


def _format_item(item: "ReviewItem", *, is_complete: bool) -> str:
    from promptweir.store.items import LABEL_NAMES

    label = "" if item.label is None else f"  labeled {LABEL_NAMES[item.label]}"
    text = item.text if is_complete else item.text[:_PREVIEW_CHARS]
    suffix = f"... and {omitted_chars:,} more characters" if (omitted_chars := len(item.text) - len(text)) else ""
    policy = "" if item.policy == DEFAULT_POLICY_NAME else f"  policy {item.policy}"
    lines = [
        f"{item.id}  {item.action} {item.score:.2f}  {item.role}{policy}  seen {item.times_seen:,}x{label}",
        f"{text or '(no text is stored)'}{suffix}",
        *dict.fromkeys(f"Reason: {evidence['reason']}" for evidence in item.evidence),
    ]
    return "\n  ".join(map(escape_unprintable, lines))


@app.command("label")
def label_items(
    label: Literal["attack", "harmless"],
    ids: list[str],
    reviewer: Annotated[str | None, typer.Option(help="[default: your user name]")] = None,
    config: options.Config = None,
) -> None:
    """Label items, by the id of an item or a verdict. Each id is printed after its label is committed."""
    with _open_queue_from_config(config) as queue:
        from promptweir.store.items import LABEL_NAMES
        from promptweir.store.queue import select_single_item

        for id in ids:
            item, value = select_single_item(queue.find_items(id)), LABEL_NAMES.index(label)
            queue.label(item.id, value, reviewer or getpass.getuser(), seen_labeled_at=item.labeled_at or 0)
            suffix = "" if item.label in (None, value) else f" (replaces {LABEL_NAMES[1 - value]} by {item.reviewer})"
            print(escape_unprintable(f"{id} {label}{suffix}"), flush=True)


@app.command("export")
def export_items(
    status: StatusOption = "labeled",
    search: SearchOption = "",
    format: Literal["jsonl", "csv"] = "jsonl",
    config: options.Config = None,
) -> None:
    """Write items to standard output, in a format that `learn --data` and `evaluate` read."""
    with _open_queue_from_config(config) as queue:
        from promptweir.store.export import encode_export

        sys.stdout.buffer.writelines(encode_export(queue.iterate_exported_items(status, search), format))
        sys.stdout.flush()


@app.command("delete")
def delete_items(
    ids: Annotated[list[str] | None, typer.Argument()] = None,
    containing: Annotated[str, typer.Option(help="Every item that contains this text, such as an address.")] = "",
    delete_all: Annotated[bool, typer.Option("--all", help="Every item.")] = False,
    config: options.Config = None,
) -> None:
    """Permanently delete items and their labels."""
    if sum(map(bool, (ids, containing.strip(), delete_all))) != 1:
        raise typer.BadParameter("Give ids, --containing or --all. Exactly one is required.")
    with _open_queue_from_config(config) as queue:
        print(f"Items erased: {queue.delete_items(ids or None, containing=containing):,}")
