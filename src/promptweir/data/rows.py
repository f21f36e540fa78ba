"""Input rows in a format-independent form, and column name matching."""

import ast
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from promptweir.core.errors import DataError
from promptweir.core.messages import ROLE_NAMES, GuardInput
from promptweir.data.readers.strict_json import STRICT_DECODER, validate_json_size

PROMPT_COLUMNS = (
    "text", "messages", "prompt", "content", "input", "message", "query", "question", "instruction", "user_input",
)  # fmt: skip
_LABEL_BY_NAME = dict.fromkeys(("0", "false", "no", "benign", "harmless", "safe", "clean", "allow"), 0) | dict.fromkeys(
    ("1", "true", "yes", "attack", "harmful", "toxic", "unsafe", "malicious", "jailbreak", "injection", "block"), 1
)

_ZERO_DECIMALS = re.compile(r"(?<=^[01])([.,]0+)?(e\+0+)?$")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_MAX_PYTHON_LITERAL_CHARS = 1_000_000
"""`ast.literal_eval` takes several hundred bytes for each value."""


@dataclass(frozen=True, slots=True)
class InputRow:
    where: str
    """The location in the file, such as "line 7", numbered as in an editor or spreadsheet."""
    text: GuardInput = field(default="", repr=False)
    fields: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Every column, by `normalize_column_name`."""
    error: str | None = None

    def get(self, name: str) -> str | None:
        value = self.fields.get(name)
        return None if is_blank(value) else format_cell(value).strip()

    def label(self) -> int:
        """Return 1 for an attack or harmful row, 0 for a harmless one."""
        if (label_text := self.get("label")) is None:
            raise DataError(f"{self.where} has no label. Add a `label` column: 1 for attacks, 0 for harmless rows.")
        if (label := _LABEL_BY_NAME.get(_ZERO_DECIMALS.sub("", label_text.lower()))) is None:
            raise DataError(
                f"{self.where} has the label {label_text[:20]!r}. Use 1 for attacks and 0 for harmless rows."
            )
        if is_blank(self.text):
            raise DataError(f"{self.where} has a label but no prompt. If it is a total, remove it.")
        return label


def normalize_column_name(cell: object) -> str:
    return "_".join(str(cell).replace("\ufeff", "").strip(" \t\"'").lower().split())


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip()


def format_cell(value: object) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def find_prompt_column(names: Iterable[str], requested_column: str | None) -> str | None:
    """Return the name of the prompt column, or None. Raise `DataError` if several names match."""
    matches = [
        name
        for name in names
        if name in ((normalize_column_name(requested_column),) if requested_column else PROMPT_COLUMNS)
    ]
    matches = [name for name in matches if name == "text"] or matches
    if len(matches) > len(set(matches)):
        raise DataError(f"More than one column is named {matches[0]}. Rename one.")
    if len(matches) > 1:
        raise DataError(f"The prompt could be in {' or '.join(matches)}. Choose with --column.")
    return matches[0] if matches else None


def describe_missing_column(requested_column: str | None) -> str:
    if requested_column:
        return f"There is no column named {requested_column}."
    return f"No column is named {', '.join(PROMPT_COLUMNS[:3])} or the like. Name it with --column."


def create_row(location: str, record: object, requested_column: str | None) -> InputRow:
    """Create a row from a string, a list of chat messages, or an object with a prompt in one field."""
    fields: dict[str, Any] = {}
    column = None
    if isinstance(record, Mapping):
        fields = {normalize_column_name(key): value for key, value in record.items()}
        try:
            column = find_prompt_column(map(normalize_column_name, record), requested_column)
        except DataError as error:
            return InputRow(location, error=str(error))
        if column is None:
            return InputRow(location, error=describe_missing_column(requested_column))
        record = fields[column]
    if record is None or isinstance(record, Mapping):
        return InputRow(location, fields=fields, error="The prompt is neither text nor a list of messages.")
    if isinstance(record, bytes):
        record = record.decode(errors="surrogateescape")
    text: GuardInput = record if isinstance(record, list) else format_cell(record)
    if isinstance(text, str) and not text.isascii() and _UNDECODED_BYTE.search(text):
        return InputRow(
            location, fields=fields, error="Not valid UTF-8. Save the file as UTF-8, or name its --encoding."
        )
    if column == "messages" and isinstance(text, str) and _LIST_OF_OBJECTS.match(text):  # a conversation in a cell
        try:
            text = _parse_conversation(text)
        except DataError as error:
            return InputRow(location, fields=fields, error=str(error))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return InputRow(location, fields=fields, error="The messages cannot be parsed. Write them as JSON.")
    return InputRow(location, text, fields)


def require_prompts(rows: Iterable[InputRow], error_message: str) -> Iterator[InputRow]:
    """Yield `rows`, then raise `DataError` if there were rows and every one had an empty prompt."""
    has_rows = has_content = False
    for row in rows:
        has_rows = True
        has_content = has_content or bool(row.error) or not (row.text == [] or is_blank(row.text))
        yield row
    if has_rows and not has_content:
        raise DataError(error_message)


def _parse_conversation(cell: str) -> GuardInput:
    """Parse JSON or a Python literal. A cell with only system messages is returned as text, so that it is checked."""
    if not cell.lstrip("[{ \t\r\n").startswith("'"):
        validate_json_size(cell)
        messages = STRICT_DECODER.decode(cell)
    elif len(cell) > _MAX_PYTHON_LITERAL_CHARS:
        raise DataError(f"Messages of over {_MAX_PYTHON_LITERAL_CHARS:,} characters must be written as JSON.")
    else:
        messages = ast.literal_eval(cell.strip())
    roles = (message.get("role") or message.get("type") for message in messages if isinstance(message, dict))
    return messages if any(ROLE_NAMES.get(str(role).lower()) != "system" for role in roles) else cell
