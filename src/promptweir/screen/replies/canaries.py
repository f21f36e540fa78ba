"""Canaries, and the encodings in which they are detected."""

import base64
import codecs
import hashlib
from collections.abc import Iterable

from promptweir.screen.replies.letters import extract_letters

_MIN_BASE64_BYTES = 8  # the Base64 of a shorter canary occurs by chance


def derive_canary(system_texts: Iterable[str]) -> str:
    """A system prompt has the same canary in every worker, so the upstream's prompt cache still matches."""
    return hashlib.sha256("".join(system_texts).encode()).hexdigest()[:16]


def encode_canary(canary: str) -> set[str]:
    """Return the letters of `canary` as written, reversed, and in ROT13, hex and Base64."""
    data = canary.encode(errors="replace")
    encodings = [canary, canary[::-1], codecs.encode(canary, "rot13"), data.hex()]
    if len(data) >= _MIN_BASE64_BYTES:  # Base64 has three alignments, and the edge groups depend on adjacent bytes
        encodings += [base64.b64encode(data[skip:][: (len(data) - skip) // 3 * 3]).decode() for skip in range(3)]
    return {*filter(None, map(extract_letters, encodings))}


def contains_canary(canary: str, text: str) -> bool:
    """Whether `text` contains an encoding of `canary`, in any case or spacing."""
    letters = extract_letters(text)
    return canary in text or any(encoding in letters for encoding in encode_canary(canary))
