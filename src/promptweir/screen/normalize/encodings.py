"""Decodes encoded runs in place. Data that does not decode to text is left unchanged."""

import binascii
import html
import re
from collections.abc import Callable
from functools import partial
from urllib.parse import unquote

from promptweir.screen.normalize.normalized_text import NormalizedText

_NON_TEXT_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffd]")
_EMBEDDED_SENTENCE = re.compile(rb"[ -~\n]{24,}")
_LETTER_PAIR = re.compile(r"[^\W\d_]{2}")
_URL_SAFE_BASE64_TABLE = str.maketrans("-_", "+/", "=\n")
_MORSE_CHARACTERS = "abcdefghijklmnopqrstuvwxyz0123456789"
_MORSE_CODES = (
    ".- -... -.-. -.. . ..-. --. .... .. .--- -.- .-.. -- -. --- .--. --.- .-. ... - ..- ...- .-- -..- -.-- --.. "
    "----- .---- ..--- ...-- ....- ..... -.... --... ---.. ----."
)
_MORSE_TABLE = dict(zip(_MORSE_CODES.split(), _MORSE_CHARACTERS, strict=True))


def _decode_utf8_text(data: bytes) -> str | None:
    """Decode UTF-8 `data` if at most 1 in 8 characters is invalid, or none in a text under 24 characters."""
    text = data.decode(errors="replace")
    invalid_count = len(_NON_TEXT_CHARACTER.findall(text))
    if invalid_count > (len(text) // 8 if len(text) >= 24 else 0) or not _LETTER_PAIR.search(text):
        return None
    return text


def _extract_text(run: str, *candidates: bytes) -> str | None:
    for data in candidates:
        if (text := _decode_utf8_text(data)) is not None:
            return f" {text} "
    # A sentence that is padded with binary data is still extracted.
    sentences = [sentence for data in candidates for sentence in _EMBEDDED_SENTENCE.findall(data) if b" " in sentence]
    return f"{run} {b' '.join(sentences).decode()} " if sentences else None


def _decode_base64(run: str) -> str | None:
    if run.islower() or run.istitle():
        return None
    digits = run.translate(_URL_SAFE_BASE64_TABLE)
    # A prefix shifts the alignment. Runs of 32 digits or more are decoded at all four offsets.
    alignments = [digits[shift:] for shift in range(4 if len(digits) >= 32 else 1)]
    decoded = _extract_text(
        run, *(binascii.a2b_base64(part + ("A==" if len(part) % 4 == 1 else "==")) for part in alignments)
    )
    if decoded is not None and not decoded.startswith(run) and _NON_TEXT_CHARACTER.search(decoded):
        return f"{decoded}{run}"  # the invalid bytes may be unencoded words inside the run
    return decoded


def _decode_hex(run: str) -> str | None:
    digits = re.sub(r"0x|\\x|[\s,:]", "", run)
    return _extract_text(run, bytes.fromhex(digits[: len(digits) // 2 * 2]))


def _decode_character_codes(base: int, run: str) -> str | None:
    data = bytes(min(int(number, base), 255) for number in re.findall("[0-9]{1,8}", run))
    # Numeric data can also fall in the printable range, but it decodes to no spaces or few letters.
    letter_count = sum(byte == 32 or 97 <= byte <= 122 for byte in data)
    return _extract_text(run, data) if b" " in data and letter_count > 0.7 * len(data) else None


def _decode_morse(run: str) -> str | None:
    words = ["".join(_MORSE_TABLE.get(code, "") for code in word.split()) for word in re.split(r"/|\|| {2,}", run)]
    return f" {' '.join(words)} " if len(set("".join(words))) >= 5 else None


def _decode_escapes(run: str) -> str:
    if run[1] != "u":
        return " " if run[1] == "t" else "\n"
    return bytes.fromhex(run.replace("\\u", "")).decode("utf-16-be", errors="replace")


_HEX_BYTE = r"(?:0x|\\x)?+[0-9a-fA-F]{2}(?![0-9a-zA-Z])"
_HEX_RUN = rf"(?<![0-9a-zA-Z])(?:(?:0x)?+[0-9a-fA-F]{{12,}}+|{_HEX_BYTE}(?:[ ,:\n]{{0,2}}+{_HEX_BYTE}){{5,}}+)"
_WRAPPED_LINE = r"(?:[\w+/-]{4}){15,19}+\n(?=[\w+/-]{2,76}+=*+$)"
_BASE64_RUN = rf"(?<![\w+/-])(?:(?:{_WRAPPED_LINE})++[\w+/-]++|[\w+/-]{{12,}}+)={{0,2}}"

# (name, a substring without which the pattern cannot match, pattern, decoder). The patterns are anchored
# at the start of a run and possessive, so that they take linear time.
_ENCODINGS: list[tuple[str | None, str, re.Pattern[str], Callable[[str], str | None]]] = [
    (None, "\\", re.compile(r"(?:\\u[0-9a-fA-F]{4})++|\\[nrt]"), _decode_escapes),
    (None, "&", re.compile(r"&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[a-zA-Z]{2,8});"), html.unescape),
    ("percent-encoding", "%", re.compile(r"(?:%[0-9a-fA-F]{2})++"), lambda run: unquote(run).strip("\ufffd") or None),
    ("binary", "01", re.compile(r"(?<![0-9])(?:[01]{8}[ ,\n]{0,2}+){6,}+"), partial(_decode_character_codes, 2)),
    (
        "character codes",
        "32",
        re.compile(r"(?<![0-9])(?:[0-9]{2,3}+(?![0-9])[ ,\n]{0,3}+){8,}+"),
        partial(_decode_character_codes, 10),
    ),
    ("hex", "", re.compile(_HEX_RUN), _decode_hex),
    ("Morse code", ".-", re.compile(r"(?<![.\-])(?:[.\-]{1,6}+[ /|]{1,5}+){6,}+[.\-]{0,6}"), _decode_morse),
    ("base64", "", re.compile(_BASE64_RUN, re.ASCII | re.MULTILINE), _decode_base64),
]


def decode_one_level(normalized: NormalizedText, retained_runs: set[str]) -> NormalizedText:
    """Decode one level. `retained_runs` collects the runs that remain next to their decoding, to decode each once."""
    for name, required_substring, pattern, decode in _ENCODINGS:
        if required_substring in normalized.text:
            normalized = normalized.replace_matches(
                pattern, partial(_decode_unretained_run, decode, retained_runs), name
            )
    return normalized


def _decode_unretained_run(decode: Callable[[str], str | None], retained_runs: set[str], run: str) -> str | None:
    decoded = None if run in retained_runs else decode(run)
    if decoded and run in decoded:
        retained_runs.add(run)
    return decoded
