"""Operations on parsed JSON."""

import json
from collections.abc import Iterator
from typing import Any

from promptweir.core.errors import RequestFormatError

Json = dict[str, Any]


def serialize_json(value: Json) -> bytes:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except ValueError:
        raise RequestFormatError("The body has a number that is out of range.") from None


def parse_json_object(data: str | bytes) -> Json | None:
    """Return None if `data` is not a JSON object."""
    try:
        value = json.loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def iterate_strings(value: Any) -> Iterator[str]:
    """Yield every string in `value`, including object keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from iterate_strings(item)
