"""JSON Lines and CSV exports, readable by `learn --data`, `evaluate` and spreadsheets."""

import codecs
import csv
import io
import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Literal

from promptweir.store.items import ReviewItem

ExportFormat = Literal["jsonl", "csv"]
FORMAT_VERSION = 1
_COLUMNS = (
    "id", "text", "label", "role", "reviewer", "action", "score", "category", "source", "reason", "times_seen",
    "excerpt", "model_version", "policy",
)  # fmt: skip
_FORMULA_PREFIXES = tuple("=+-@＝＋－＠")


def encode_export(items: Iterable[ReviewItem], format: ExportFormat) -> Iterator[bytes]:
    """Yield the lines of an export. JSON Lines is lossless; CSV escapes formulas and replaces invalid characters."""
    if format == "csv":  # Excel detects UTF-8 only from a byte order mark
        yield codecs.BOM_UTF8 + _encode_csv_line([*_COLUMNS, "first_seen", "format_version"])
    for item in items:
        row = {name: getattr(item, name) for name in _COLUMNS}
        row["first_seen"] = datetime.fromtimestamp(item.first_seen, UTC).isoformat(timespec="seconds")
        row["format_version"] = FORMAT_VERSION
        yield _encode_csv_line(row.values()) if format == "csv" else json.dumps(row).encode() + b"\n"


def _encode_csv_line(cells: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(_escape_cell, cells))
    return line.getvalue().encode(errors="replace")


def _escape_cell(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\0", "\ufffd")
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) or text.startswith(("\t", "\r")) else text
