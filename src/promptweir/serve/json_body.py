"""JSON bodies, parsed once and strictly, so that no other parser can interpret them differently."""

from array import array
from itertools import accumulate

import jiter
from starlette.requests import Request

from promptweir.core.messages import MAX_NESTING
from promptweir.formats.json_values import Json
from promptweir.serve.errors import HttpError, create_invalid_request_error, create_too_large_error

MAX_JSON_VALUES = 200_000
_BRACKET_DEPTH_DELTAS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NON_BRACKET_BYTES = bytes(set(range(256)) - set(b"[{]}"))


async def read_json_bytes(request: Request) -> bytes:
    """Require `application/json`, which a browser cannot send cross-origin without a CORS preflight."""
    media_type, _, parameters = request.headers.get("content-type", "").lower().replace('"', "").partition(";")
    if media_type.strip() != "application/json" or parameters.strip() not in ("", "charset=utf-8", "charset=utf8"):
        raise HttpError(415, "unsupported_media_type", "Send UTF-8 JSON, with Content-Type: application/json.")
    return await request.body()


def parse_json_body(data: bytes) -> Json:
    _validate_complexity(data)
    try:
        value = jiter.from_json(data, allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="none")
    except ValueError as error:
        if "duplicate key" in str(error):  # this message quotes the key; the others give only a position
            raise create_invalid_request_error(
                "The body has a duplicate key, which servers read in different ways."
            ) from None
        raise create_invalid_request_error(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise create_invalid_request_error("The body must be a JSON object.")
    return value


def _validate_complexity(data: bytes) -> None:
    """Enforce `MAX_JSON_VALUES` and `MAX_NESTING` before parsing, which can expand 2 bytes of JSON to 60."""
    if len(data) < MAX_JSON_VALUES and data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return
    segments = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * MAX_JSON_VALUES)
    structure = b"".join(segments[::2])  # the bytes outside string literals
    if len(segments) > 4 * MAX_JSON_VALUES or sum(map(structure.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise create_too_large_error(f"The body holds more than {MAX_JSON_VALUES:,} values. Send fewer.")
    if (
        max(accumulate(array("b", structure.translate(_BRACKET_DEPTH_DELTAS, _NON_BRACKET_BYTES))), default=0)
        > MAX_NESTING
    ):
        raise create_too_large_error(f"The body is nested more than {MAX_NESTING} levels deep.")
