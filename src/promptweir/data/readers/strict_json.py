"""JSON decoding that rejects duplicate keys and bounds memory."""

import json
import re
from itertools import islice
from typing import Any

from promptweir.core.errors import DataError

MAX_JSON_TOKENS = 5_000_000
"""Keys and values in one document. Each takes up to about 100 bytes when decoded, however short its source is."""
_KEY_OR_VALUE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[{]|[^\s,:\[\]{}"]++')


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key occurs twice in one object, so one of its values would go unread")
    return fields


STRICT_DECODER = json.JSONDecoder(object_pairs_hook=_build_unique_dict, strict=False)


def validate_json_size(text: str) -> None:
    if len(text) > MAX_JSON_TOKENS and any(islice(_KEY_OR_VALUE.finditer(text), MAX_JSON_TOKENS, None)):
        raise DataError(f"Over the limit of {MAX_JSON_TOKENS:,} JSON keys and values. Use JSON Lines, one row a line.")


def format_json_error(error: Exception) -> str:
    return f"Not valid JSON: {'nested too deeply' if isinstance(error, RecursionError) else error}."
