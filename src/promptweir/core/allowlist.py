"""Exact texts that are exempt from checking."""

import hashlib
import math
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from promptweir.core.messages import Role

LabeledExpiries = Mapping[str, float]
"""Maps a result of `compute_text_digest` to its expiry, as a Unix timestamp."""


def compute_text_digest(text: str, role: Role) -> str:
    return hashlib.sha256(f"{role}\0{text}".encode(errors="surrogatepass")).hexdigest()


class Allowlist:
    """Entries from the settings, which are fixed, and from review labels, which can be replaced. Thread-safe."""

    def __init__(self, entries: Iterable[tuple[str, Role, datetime | None]] = ()) -> None:
        """Each of `entries` is a text, its role and its expiry."""
        self._configured_expiries: dict[str, float] = {}
        for text, role, expiry in entries:
            timestamp = expiry.replace(tzinfo=expiry.tzinfo or UTC).timestamp() if expiry else math.inf
            digest = compute_text_digest(text, role)
            self._configured_expiries[digest] = max(timestamp, self._configured_expiries.get(digest, timestamp))
        self._labeled_expiries: LabeledExpiries = {}

    def replace_labeled_entries(self, expiry_by_digest: LabeledExpiries) -> None:
        self._labeled_expiries = expiry_by_digest

    def contains_text(self, text: str | None, role: Role) -> bool:
        if not (self._configured_expiries or self._labeled_expiries) or not text:
            return False
        digest = compute_text_digest(text, role)
        return time.time() < max(self._configured_expiries.get(digest, 0), self._labeled_expiries.get(digest, 0))
