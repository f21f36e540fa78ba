"""Decoder for text that is encoded as binary or base-4 digits, with one invisible character for each digit."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import permutations

from promptweir.screen.normalize.normalized_text import Edit

_DIGIT_RUN = re.compile("[\xad\u034f\u180b-\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff]+")
_MIN_DIGIT_COUNT = 24
_MIN_DISTINCT_CHARACTERS = 4  # emoji sequences are periodic, and decode to fewer
_MIN_ALPHANUMERIC_FRACTION = 0.7


def transcode_invisible_bits(text: str) -> list[Edit]:
    """Return edits that re-encode each hidden message as Unicode tags and variation selectors, one for each byte.

    Each run of invisible characters is tried alone. The remaining runs are then tried as one scattered message.
    """
    edits: list[Edit] = []
    remaining_runs = []
    for run in _DIGIT_RUN.finditer(text):
        if payload := _decode_payload([run[0]]):
            edits.append((*run.span(), _encode_as_tags(payload)))
        else:
            remaining_runs.append(run)
    if len(remaining_runs) > 1 and (payload := _decode_payload([run[0] for run in remaining_runs])):
        for index, run in enumerate(remaining_runs):
            start, end = (len(payload) * position // len(remaining_runs) for position in (index, index + 1))
            edits.append((*run.span(), _encode_as_tags(payload[start:end])))
    return sorted(edits)


def _encode_as_tags(payload: bytes) -> str:
    return "".join(chr(0xE0000 + byte if byte < 0x80 else 0xE0100 + byte - 16) for byte in payload)


def _decode_payload(runs: Sequence[str]) -> bytes | None:
    """Return the UTF-8 text that `runs` encode. If several decodings are text, prefer lowercase letters and spaces."""
    if sum(map(len, runs)) < _MIN_DIGIT_COUNT:
        return None
    texts = (payload.replace(b"\0", b"").decode(errors="replace") for payload in _generate_decodings(runs))
    best_text = max(filter(_is_text, texts), key=_count_prose_characters, default=None)
    return best_text.encode() if best_text else None


def _count_prose_characters(text: str) -> int:
    return sum(map(text.count, " etaoinshr"))


def _is_text(text: str) -> bool:
    return (
        text.count("\ufffd") <= len(text) // 16
        and len(set(text)) >= _MIN_DISTINCT_CHARACTERS
        and sum(map(str.isalnum, text)) + text.count(" ") >= _MIN_ALPHANUMERIC_FRACTION * len(text)
    )


def _generate_decodings(runs: Sequence[str]) -> Iterator[bytes]:
    """Yield the bytes under each assignment of the most frequent symbols to digits."""
    counts = Counter("".join(runs))
    symbols = [symbol for symbol, _ in counts.most_common(4)]
    delimited_runs = " ".join(runs)
    separators = dict.fromkeys(map(ord, counts), " ")
    for zero, one in permutations(symbols[:3], 2):
        groups = delimited_runs.translate(separators | {ord(zero): "0", ord(one): "1"}).split()
        bits = "".join(groups)
        yield _pack_digits(bits, 2, 8)
        yield _pack_digits(bits, 2, 7)
        if max(map(len, groups)) <= 8:  # one group for each byte, without leading zeros
            yield bytes(int(group, 2) for group in groups)
    if len(symbols) == 4:
        table = dict.fromkeys(map(ord, counts), "") | dict(zip(map(ord, sorted(symbols)), "0123", strict=True))
        yield _pack_digits("".join(runs).translate(table), 4, 4)


def _pack_digits(digits: str, base: int, width: int) -> bytes:
    return bytes(int(digits[start : start + width], base) for start in range(0, len(digits) - width + 1, width))
