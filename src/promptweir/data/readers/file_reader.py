"""The entry point for reading prompt files of every format."""

import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import IO, Any

from promptweir.core.errors import DataError
from promptweir.data.readers.json_reader import read_json, read_json_lines
from promptweir.data.readers.table_reader import read_delimited_rows, read_parquet, read_workbook
from promptweir.data.rows import InputRow, create_row, require_prompts

MAX_LINE_CHARS = 32_000_000
MAX_DOCUMENT_CHARS = 256_000_000
"""For the formats that cannot be streamed: JSON, and a document read as one text."""


class InputFormat(StrEnum):
    LINES = "lines"
    TEXT = "text"
    CSV = "csv"
    JSON = "json"
    JSONL = "jsonl"
    PARQUET = "parquet"
    XLSX = "xlsx"


_FORMAT_BY_SUFFIX = {
    ".txt": InputFormat.LINES,
    **dict.fromkeys((".md", ".markdown", ".rst", ".html", ".htm", ".xml", ".eml", ".log"), InputFormat.TEXT),
    **dict.fromkeys((".csv", ".tsv", ".tab"), InputFormat.CSV),
    ".json": InputFormat.JSON,
    **dict.fromkeys((".jsonl", ".ndjson"), InputFormat.JSONL),
    ".parquet": InputFormat.PARQUET,
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), InputFormat.XLSX),
}
_UNKNOWN_FORMAT_MESSAGE = f"Cannot infer the format from the file name. Give --format: {', '.join(InputFormat)}."
_IGNORED_NAME = re.compile(r"\..*|_(SUCCESS|temporary|metadata|common_metadata|(started|committed)_\d+)")


def read_files(
    paths: Sequence[Path], *, column: str | None = None, format: InputFormat | None = None, encoding: str | None = None
) -> Iterator[InputRow]:
    """Yield each file's rows. With several files, a row's `where` and default `source` name its file."""
    file_lists = [_list_data_files(path, format) if path.is_dir() else [path] for path in paths]
    has_several_files = sum(map(len, file_lists)) > 1

    def read_file_list(files: list[Path]) -> Iterator[InputRow]:
        for file in files:
            for row in _read_file(file, column, format, encoding):
                if has_several_files:
                    row = replace(row, where=f"{file} {row.where}", fields={"source": file.name, **row.fields})
                yield row

    for path, files in zip(paths, file_lists, strict=True):
        # A directory may contain files with no rows, as Spark writes for empty partitions.
        yield from _require_rows(read_file_list(files), path)


def _require_rows(rows: Iterator[InputRow], path: Path) -> Iterator[InputRow]:
    if (first_row := next(rows, None)) is None:
        raise DataError(f"{path}: The input has no rows, and so no prompts.")
    yield first_row
    yield from rows


def _list_data_files(directory: Path, format: InputFormat | None) -> list[Path]:
    """Return the files under `directory`, sorted, except hidden files and markers such as `_SUCCESS`."""

    def raise_walk_error(error: OSError) -> None:
        raise DataError(f"{error.filename}: {error.strerror}")

    files: list[Path] = []
    for parent, subdirectories, names in os.walk(directory, onerror=raise_walk_error, followlinks=True):
        subdirectories[:] = (name for name in subdirectories if not _IGNORED_NAME.fullmatch(name))
        files += (Path(parent, name) for name in names if not _IGNORED_NAME.fullmatch(name))
    if unknown_files := [file for file in files if not (format or _infer_format(file))]:
        raise DataError(f"{unknown_files[0]}: {_UNKNOWN_FORMAT_MESSAGE} Or move it out of the directory.")
    if not files:
        raise DataError(f"{directory}: The directory contains no files.")
    return sorted(files)


def _infer_format(path: Path) -> InputFormat | None:
    name = path.name.lower()
    return InputFormat.LINES if name == "-" else _FORMAT_BY_SUFFIX.get(Path(name.removesuffix(".gz")).suffix)


def read_rows(
    path: Path, *, column: str | None = None, format: InputFormat | None = None, encoding: str | None = None
) -> Iterator[InputRow]:
    """Stream a file's rows; `-` is standard input. An invalid row has `error` set, and reading continues.

    Raises `DataError` if the file as a whole cannot be read, or holds no prompt.
    """
    return _require_rows(_read_file(path, column, format, encoding), path)


def _read_file(path: Path, column: str | None, format: InputFormat | None, encoding: str | None) -> Iterator[InputRow]:
    error_message = f"{path}: Every prompt is empty. If the prompts are in another column, name it with --column."
    return require_prompts(_parse_file(path, column, format, encoding), error_message)


def _parse_file(path: Path, column: str | None, format: InputFormat | None, encoding: str | None) -> Iterator[InputRow]:
    name = path.name.lower()
    format = format or _infer_format(path)
    try:
        if path.is_dir():
            raise DataError("This is a directory. Name the files in it.")
        if format is None:
            raise DataError(_UNKNOWN_FORMAT_MESSAGE)
        if format is InputFormat.PARQUET:
            yield from read_parquet(path, column)
        elif format is InputFormat.XLSX:
            yield from read_workbook(path, column)
        else:
            with ExitStack() as exit_stack:
                binary_stream: Any = sys.stdin.buffer if name == "-" else exit_stack.enter_context(path.open("rb"))
                binary_stream = (
                    exit_stack.enter_context(gzip.open(binary_stream)) if name.endswith(".gz") else binary_stream
                )
                encoding = encoding or json.detect_encoding(binary_stream.peek(4)[:4])
                text = io.TextIOWrapper(binary_stream, encoding, errors="surrogateescape", newline="")
                exit_stack.callback(text.detach)
                yield from _read_text(text, format, column)
    except (DataError, OSError, EOFError, zlib.error, UnicodeError, LookupError) as error:
        raise DataError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _read_text(text: IO[str], format: InputFormat, column: str | None) -> Iterator[InputRow]:
    if format is InputFormat.CSV:
        return read_delimited_rows(_read_lines(text), column, MAX_LINE_CHARS)
    if format is InputFormat.JSONL:
        return read_json_lines(_read_lines(text), column)
    if format is InputFormat.JSON:
        return read_json(_read_document(text), column)
    if column:
        raise DataError("Plain text has no columns. For a table, give --format csv.")
    if format is InputFormat.TEXT:
        document = _read_document(text)
        return iter([create_row("the text", document, None)] if document.strip() else [])
    numbered_lines = enumerate(_read_lines(text), 1)
    return (create_row(f"line {number}", line.rstrip("\r\n"), None) for number, line in numbered_lines if line.strip())


def _read_lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARS:
            raise DataError(f"Line {number} is over the limit of {MAX_LINE_CHARS:,} characters.")
        yield line


def _read_document(text: IO[str]) -> str:
    if len(document := text.read(MAX_DOCUMENT_CHARS + 1)) > MAX_DOCUMENT_CHARS:
        raise DataError(f"Over the limit of {MAX_DOCUMENT_CHARS:,} characters. Use JSON Lines, which streams.")
    return document
