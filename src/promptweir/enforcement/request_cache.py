"""Recent requests, for a gateway that sends a reply to be checked without its request."""

import hashlib
import threading
from collections.abc import Sequence

from cachetools import TTLCache

from promptweir.core.messages import Part

MAX_CACHED_CHARS = 32_000_000
RETENTION_S = 600
_OVERHEAD_CHARS = 256  # the approximate memory of an entry or a part, apart from its text


class RequestCache:
    """Thread-safe. The entries are in this process's memory only."""

    def __init__(self) -> None:
        self._cache: TTLCache[bytes, Sequence[Part]] = TTLCache(MAX_CACHED_CHARS, RETENTION_S, getsizeof=_compute_size)
        self._lock = threading.Lock()

    def add_parts(self, call_id: str | None, parts: Sequence[Part]) -> None:
        if call_id and _compute_size(parts) <= MAX_CACHED_CHARS:
            with self._lock:
                self._cache[_hash_id(call_id)] = parts

    def get_parts(self, call_id: str | None) -> Sequence[Part]:
        """Return no parts for an unknown or expired `call_id`."""
        with self._lock:
            return self._cache.get(_hash_id(call_id), ()) if call_id else ()


def _hash_id(call_id: str) -> bytes:
    return hashlib.sha256(call_id.encode(errors="replace")).digest()


def _compute_size(parts: Sequence[Part]) -> int:
    return _OVERHEAD_CHARS + sum(_OVERHEAD_CHARS + len(part.text or "") for part in parts)
