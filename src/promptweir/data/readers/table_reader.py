"""Readers for CSV, workbooks and Parquet. They accept any common separator, title rows and empty rows."""

import csv
import json
import os
import subprocess
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from promptweir.core.errors import DataError
from promptweir.data.readers import workbook_process
from promptweir.data.rows import (
    InputRow,
    create_row,
    describe_missing_column,
    find_prompt_column,
    format_cell,
    is_blank,
    normalize_column_name,
    require_prompts,
)

HEADER_SEARCH_ROWS = 50
MAX_COLUMNS = 100_000
MAX_RECORD_LINES = 1_000_000
MAX_PARQUET_ROW_BYTES = 32_000_000
WORKBOOK_BASE_MEMORY_BYTES = 512_000_000
WORKBOOK_MEMORY_PER_FILE_BYTE = 100
_PARQUET_BATCH_ROWS = 8
"""Small, because dictionary encoding stores a repeated value once and a batch expands each occurrence."""
_SEPARATORS = ",;\t|"
_HEADER_ONLY_NAMES = frozenset({"id", "label", "role"})
_FORMULA_ERROR = "The prompt starts with = and was saved as a formula with no result. Save the table as CSV."
_QUOTE_ERROR = 'A quote is unmatched. Write "" for one in a text.'

_TableRecord = tuple[str, Sequence[str] | str]
"""A location, and either the cells there or an error message."""


class _HeaderFinder:
    """Receives a table's rows in order, until one names the prompt column."""

    def __init__(self, column: str | None) -> None:
        self.names: list[str] = []
        self._column = column
        self._preceding_shapes: list[tuple[int, int]] = []  # (non-empty cell count, width)

    def match_row(self, cells: Sequence[str]) -> bool:
        if len(cells) > MAX_COLUMNS:
            raise DataError(f"A row is over the limit of {MAX_COLUMNS:,} columns.")
        names = [normalize_column_name(cell) for cell in cells]
        if find_prompt_column(names, self._column):
            self.names = names
        else:
            self._preceding_shapes.append((sum(map(bool, names)), _get_width(names)))
        return bool(self.names)

    @property
    def is_ambiguous(self) -> bool:
        """Whether the match may be a data row with a cell such as `question`, in a table that starts above it.

        Title rows are narrower than their table or have more gaps. Above one column, a title with a comma is neither.
        """
        if self._column or not _HEADER_ONLY_NAMES.isdisjoint(self.names):
            return False
        width = _get_width(self.names)
        full_row_count = sum(count >= max(2, width - 1) and end >= width for count, end in self._preceding_shapes)
        return full_row_count > (width == 1)

    def validate_match(self, row_number: int) -> None:
        if self.is_ambiguous:
            raise DataError(
                f"Row {row_number} has a cell that reads {find_prompt_column(self.names, None)}, but the table "
                "seems to start above it. Name the prompt's column with --column."
            )


def _get_width(names: list[str]) -> int:
    return max((number for number, name in enumerate(names, 1) if name), default=0)


def _get_prompt_index(names: list[str], column: str | None) -> int:
    return names.index(find_prompt_column(names, column) or "")


def _convert_records(records: Iterable[_TableRecord], names: list[str], column: str | None) -> Iterator[InputRow]:
    prompt_index = _get_prompt_index(names, column)
    for location, cells in records:
        if isinstance(cells, str):
            yield InputRow(location, error=cells)
        elif all(map(is_blank, cells)) or (
            len(cells) == len(names) > 1 and list(map(normalize_column_name, cells)) == names
        ):
            continue
        elif len(cells) <= prompt_index or not all(map(is_blank, cells[len(names) :])):
            message = f"{len(cells)} cells under {len(names)} columns. Quote text that holds a separator."
            yield InputRow(location, error=message)
        else:
            yield create_row(location, dict(zip(names, cells, strict=False)), column)


def read_delimited_rows(lines: Iterator[str], column: str | None, max_record_chars: int) -> Iterator[InputRow]:
    """Use the separator that produces a header, because commas in prompts defeat statistical detection."""
    csv.field_size_limit(max(csv.field_size_limit(), max_record_chars))
    finders = {separator: _HeaderFinder(column) for separator in _SEPARATORS}
    has_content = False
    for line_number, line in enumerate(lines, 1):
        has_content = has_content or not is_blank(line)
        if not has_content:
            continue
        if line_number > HEADER_SEARCH_ROWS:
            break
        if matches := [s for s, finder in finders.items() if finder.match_row(next(csv.reader([line], delimiter=s)))]:
            separator = min(matches, key=lambda s: (-len(finders[s].names), not finders[s].is_ambiguous))
            finders[separator].validate_match(line_number)
            names = finders[separator].names
            parser = _RecordParser(separator, f"{separator} " in line, len(names), max_record_chars)
            yield from _convert_records(parser.parse_records(lines, line_number + 1), names, column)
            return
    if has_content:
        raise DataError(f"{describe_missing_column(column)} For one prompt a line and no header, use --format lines.")


class _RecordParser:
    """`csv.reader` with recovery: an unmatched quote affects only its own line."""

    def __init__(self, separator: str, is_padded: bool, column_count: int, max_record_chars: int) -> None:
        self._separator = separator
        self._column_count = column_count
        self._max_record_chars = max_record_chars
        self._dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": is_padded, "strict": True}

    def parse_records(self, lines: Iterator[str], line_number: int) -> Iterator[_TableRecord]:
        first_line = next(lines, None)
        while first_line is not None:
            consumed_lines: list[str] = []
            cells = self._parse_record(self._track_lines(chain([first_line], lines), consumed_lines))
            first_line = None
            if cells is not None and not self._is_unquoted_tsv(consumed_lines):
                yield f"line {line_number}", cells
            else:
                # A quote left open on an inner line would fail at the same later line, so only the last line can start
                # a multi-line record. No line is parsed more than twice.
                if len(consumed_lines) > 1:
                    first_line = consumed_lines.pop()
                for number, line in enumerate(consumed_lines, line_number):
                    yield f"line {number}", self._parse_single_line(line)
            line_number += len(consumed_lines)
            first_line = first_line or next(lines, None)

    def _track_lines(self, lines: Iterator[str], consumed_lines: list[str]) -> Iterator[str]:
        """Yield `lines` and append each to `consumed_lines`, up to the size limits of one record."""
        char_count = 0
        for line in islice(lines, MAX_RECORD_LINES):
            consumed_lines.append(line)
            if (char_count := char_count + len(line)) > self._max_record_chars:
                return
            yield line

    def _parse_record(self, lines: Iterable[str]) -> list[str] | None:
        try:
            cells = next(csv.reader(lines, **self._dialect))
        except csv.Error:
            return None
        return [self._separator.join(cells)] if self._column_count == 1 else cells

    def _parse_single_line(self, line: str) -> list[str] | str:
        if (cells := self._parse_record([line])) is not None:
            return cells
        # Tab-separated files often use no quoting, so a quote there is part of the text.
        return line.rstrip("\r\n").split("\t") if self._separator == "\t" else _QUOTE_ERROR

    def _is_unquoted_tsv(self, lines: list[str]) -> bool:
        """Whether the quotes that join `lines` into one record are in two complete tab-separated rows."""
        return (
            self._separator == "\t"
            and len(lines) > 1
            and not lines[-1].startswith("\t")  # tab-indented text in a quoted cell
            and all(line.count("\t") >= self._column_count - 1 for line in (lines[0], lines[-1]))
        )


def read_workbook(path: Path, column: str | None) -> Iterator[InputRow]:
    """Read every sheet. A non-empty sheet without the prompt column becomes an error row."""
    has_header = False
    skipped_sheets: list[str] = []
    with closing(_read_workbook_cells(path)) as workbook_rows:
        for sheet_name, sheet_rows in groupby(workbook_rows, itemgetter(0)):
            finder = _HeaderFinder(column)
            for _, row_number, cells in islice(sheet_rows, HEADER_SEARCH_ROWS):
                if finder.match_row(_expand_cells(cells, max(cells) + 1)):
                    finder.validate_match(row_number)
                    break
            else:
                skipped_sheets.append(sheet_name)
                continue
            has_header = True
            yield from _read_sheet(sheet_name, sheet_rows, finder.names, column)
    if skipped_sheets and not has_header:
        raise DataError(describe_missing_column(column))
    for sheet_name in skipped_sheets:
        message = "This sheet has no prompt column and was not read. Rename its column to match, or remove the sheet."
        yield InputRow(f"sheet {sheet_name}", error=message)


_SheetRow = tuple[str, int, dict[int, Any]]
"""The sheet name, the row number, and the non-empty cells by column index. None is a formula with no result."""


def _read_sheet(sheet_name: str, rows: Iterable[_SheetRow], names: list[str], column: str | None) -> Iterator[InputRow]:
    prompt_index = _get_prompt_index(names, column)

    def convert_cells(cells: dict[int, Any]) -> list[str] | str:
        if cells.get(prompt_index, "") is None:
            return _FORMULA_ERROR
        if min(cells) >= len(names) and any(cells.values()):
            return "The row has cells only outside the table's columns. Move or delete them."
        return _expand_cells(cells, len(names))

    records = ((f"{sheet_name} row {row_number}", convert_cells(cells)) for _, row_number, cells in rows)
    message = f"Every prompt in sheet {sheet_name} is empty. If they are in another column, name it with --column."
    return require_prompts(_convert_records(records, names, column), message)


def _expand_cells(cells: dict[int, Any], width: int) -> list[str]:
    return ["" if (value := cells.get(index)) is None else format_cell(value) for index in range(width)]


def _read_workbook_cells(path: Path) -> Generator[_SheetRow, None, None]:
    memory_bytes = WORKBOOK_BASE_MEMORY_BYTES + WORKBOOK_MEMORY_PER_FILE_BYTE * path.stat().st_size
    command = [sys.executable, "-P", workbook_process.__file__, str(path), str(memory_bytes)]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",  # openpyxl imports numpy, whose per-thread buffers count toward the limit
        "RUST_BACKTRACE": "0",
    }
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
        try:
            for line in process.stdout or ():
                if not line.endswith(b"\n"):  # the process aborted while writing
                    break
                if isinstance(output := json.loads(line), str):
                    raise DataError(f"Not a readable workbook ({output}).")
                yield output[0], output[1], dict(output[2])
            if process.wait():
                raise DataError(
                    f"Reading the workbook needs more than its memory limit of {memory_bytes // 10**6:,} MB. The usual "
                    "cause is a stray cell far from the table: find it with Ctrl+End and delete it, or save as CSV."
                )
        finally:
            process.kill()


def read_parquet(path: Path, column: str | None) -> Iterator[InputRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as table:
            if not find_prompt_column(map(normalize_column_name, table.schema_arrow.names), column):
                raise DataError(describe_missing_column(column))
            for index in range(table.num_row_groups):
                _validate_row_group(table.metadata.row_group(index))
            batches = table.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False)
            for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
                if not all(value is None for value in record.values()):
                    yield create_row(f"row {number}", record, column)
    except (pyarrow.ArrowException, OverflowError) as error:
        raise DataError(f"Not a readable Parquet file ({error}).") from None


def _validate_row_group(row_group: Any) -> None:
    """Refuse oversized rows before decompression. A run-length encoded list item still takes 8 bytes in memory."""
    chunks = map(row_group.column, range(row_group.num_columns))
    byte_count = sum(chunk.total_uncompressed_size + 8 * chunk.num_values for chunk in chunks)
    if byte_count > MAX_PARQUET_ROW_BYTES * max(row_group.num_rows, 1):
        raise DataError(f"The rows average more than the limit of {MAX_PARQUET_ROW_BYTES:,} bytes, uncompressed.")
