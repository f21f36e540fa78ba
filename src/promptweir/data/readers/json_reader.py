"""Readers for JSON and JSON Lines."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from promptweir.core.errors import DataError
from promptweir.data.readers.strict_json import STRICT_DECODER, format_json_error, validate_json_size
from promptweir.data.rows import PROMPT_COLUMNS, InputRow, create_row, find_prompt_column, normalize_column_name

_ROW_LIST_KEYS = ("data", "items", "records", "results", "rows")
_ENVELOPE_KEYS = ("message", "query")
"""Prompt column names that API responses also use for a status or an echoed request."""
_MAX_ENVELOPE_DEPTH = 8


def read_json_lines(lines: Iterable[str], column: str | None) -> Iterator[InputRow]:
    for line_number, line in enumerate(lines, 1):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        location = f"line {line_number}"
        try:
            validate_json_size(line)
            value = STRICT_DECODER.decode(line)
        except DataError as error:
            yield InputRow(location, error=str(error))
        except (ValueError, RecursionError) as error:
            yield InputRow(location, error=format_json_error(error).replace("line 1 column", "column"))
        else:
            is_row_list = isinstance(value, list) and not all(map(_is_message, value))
            for record in value if is_row_list else [value]:
                yield from _convert_record(location, record, column)


def read_json(text: str, column: str | None) -> Iterator[InputRow]:
    """Read concatenated JSON values, each a list of rows, an object that wraps such a list, or one row."""
    validate_json_size(text)
    item_number = offset = 0
    while (offset := json.decoder.WHITESPACE.match(text, offset).end()) < len(text):  # type: ignore[attr-defined]
        try:
            value, offset = STRICT_DECODER.raw_decode(text, offset)
        except (ValueError, RecursionError) as error:
            raise DataError(format_json_error(error)) from None
        for record in _unwrap_document(value, column):
            item_number += 1
            yield from _convert_record(f"item {item_number}", record, column)


def _unwrap_document(value: Any, column: str | None) -> list[Any]:
    """Return the records of a top-level JSON value."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    lists = {key: child for key, child in value.items() if isinstance(child, list) and child}
    if prompt_column := find_prompt_column(map(normalize_column_name, value), column):
        if not column and prompt_column not in map(normalize_column_name, lists):
            for key, child in value.items():
                if key in lists and (prompt_column in _ENVELOPE_KEYS or _has_column(child, PROMPT_COLUMNS)):
                    raise DataError(_describe_ambiguity(prompt_column, key))
            if nested_key := _find_nested_rows(value, prompt_column):
                raise DataError(_describe_ambiguity(prompt_column, nested_key))
        return [value]
    if len(lists) > 1:
        raise DataError(f"The rows could be under {' or '.join(lists)}. Save one list to a file.")
    for key, records in lists.items():
        # In {"body": "...", "tags": ["a"]}, the strings of the list are not the prompts.
        names_rows = (
            normalize_column_name(key) in _ROW_LIST_KEYS
            or normalize_column_name(key).removesuffix("s") in PROMPT_COLUMNS
        )
        if names_rows or isinstance(records[0], dict | list) or not any(isinstance(v, str) for v in value.values()):
            return records
    return [value]


def _convert_record(location: str, record: Any, column: str | None) -> Iterator[InputRow]:
    """Yield the row for `record`, or the rows nested in it if `column` selects those."""
    if not isinstance(record, dict):
        yield create_row(location, record, column)
    elif column:
        name = normalize_column_name(column)
        has_own_prompt = _has_column(record, [name])
        nested_records = [
            nested_record
            for key, child in record.items()
            if normalize_column_name(key) != name and (not has_own_prompt or _is_row_list_key(key, name))
            for candidate in _iterate_containers(child)
            if _has_column(candidate, [name])
            for nested_record in (candidate if isinstance(candidate, list) else [candidate])
        ]
        is_envelope = name in _ENVELOPE_KEYS and any(
            normalize_column_name(key) in _ROW_LIST_KEYS and isinstance(child, list) and _has_column(child, [name])
            for key, child in record.items()
        )
        if not nested_records or (has_own_prompt and not is_envelope):
            yield create_row(location, record, column)
        yield from (create_row(location, nested_record, column) for nested_record in nested_records)
    else:
        row = create_row(location, record, None)
        prompt_column = None if row.error else find_prompt_column(row.fields, None)
        if prompt_column and (nested_key := _find_nested_rows(record, prompt_column)):
            row = InputRow(location, error=_describe_ambiguity(prompt_column, nested_key))
        yield row


def _find_nested_rows(record: dict[str, Any], prompt_column: str) -> str | None:
    """Return the key of a field that may hold the prompts in place of `prompt_column`."""
    for key, child in record.items():
        if normalize_column_name(key) != prompt_column and _is_row_list_key(key, prompt_column):
            for container in _iterate_containers(child):
                is_row_list = isinstance(container, list) and (
                    isinstance(container[0], dict) or normalize_column_name(key) in _ROW_LIST_KEYS
                )
                if is_row_list or _has_column(container, PROMPT_COLUMNS):
                    return key
    return None


def _is_row_list_key(key: str, prompt_column: str) -> bool:
    return prompt_column in _ENVELOPE_KEYS or normalize_column_name(key) in _ROW_LIST_KEYS


def _iterate_containers(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield `value` if it is an object or a non-empty list, and the same for the fields of each object."""
    if isinstance(value, dict | list) and value:
        yield value
        if isinstance(value, dict) and depth < _MAX_ENVELOPE_DEPTH:
            for child in value.values():
                yield from _iterate_containers(child, depth + 1)


def _has_column(container: Any, names: Iterable[str]) -> bool:
    """Whether an object, or any object in a list, has one of `names` as a key."""
    records = container if isinstance(container, list) else [container]
    return any(normalize_column_name(key) in names for record in records if isinstance(record, dict) for key in record)


def _is_message(item: object) -> bool:
    return isinstance(item, dict) and ("role" in item or "type" in item) and "text" not in item


def _describe_ambiguity(prompt_column: str, key: str) -> str:
    return f"The prompt could be in {prompt_column}, or in each item of {key}. Choose with --column."
