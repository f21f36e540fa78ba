"""Splits a text into the spans that redaction can replace: sentences and lines, inside the strings if it is JSON."""

import json
import re
from collections.abc import Iterator

from promptweir.screen.normalize.normalized_text import Span

MAX_SENTENCE_CHARS = 600
"""A longer sentence, as in minified markup, is split after a space or a tag."""

_MAX_JSON_DEPTH = 3  # JSON that is serialized inside a JSON string, and so on
_SENTENCE_END = re.compile(
    r"""
    [.!?؟।]["'”’)\]]{0,3}(?=\s+[^\sa-z])  # not before a lowercase letter, as in "e.g. this"
    | [。！？][」』”）]?
    | (?<![^\n]{59}[a-z,])(?=\r?\n)(?<!\r) | (?=\r?\n(?![ \t]{0,8}[a-z]))  # a line break, except in hard-wrapped prose
    """,
    re.VERBOSE,
)
_INTRODUCED_CODE_BLOCK = re.compile(
    r":\s{1,4}```.{0,500}?```", re.DOTALL
)  # part of the sentence that ends in the colon
_BOUNDED_CHUNK = re.compile(
    rf"(?=\S)(.{{1,{MAX_SENTENCE_CHARS}}}\Z|.{{1,{MAX_SENTENCE_CHARS - 1}}}[\s>]|.{{{MAX_SENTENCE_CHARS}}})", re.DOTALL
)
_JSON_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"(\s*:)?')
_JSON_CHARACTER = re.compile(r"(?i:\\ud[89ab]..\\ud[c-f]..)|\\u....|\\.|.", re.DOTALL)
_FIELD_NAME = re.compile(r"[\w$@.-]{0,24}", re.ASCII)


def is_json_text(text: str) -> bool:
    """Return whether `text` is a JSON object, array or string, or JSON Lines of them. A byte order mark is ignored."""
    text = text.removeprefix("\ufeff").strip()
    return _is_json_value(text) or all(_is_json_value(line) for line in re.split(r"\n\s*", text))


def split_sentences(text: str, json_depth: int = 0) -> Iterator[Span]:
    """Yield disjoint spans in ascending order, none of which starts or ends with whitespace.

    In JSON, every span is inside one string and splits no escape sequence, and short field names have no span.
    """
    if json_depth < _MAX_JSON_DEPTH and is_json_text(text):
        for match in _JSON_STRING.finditer(text):
            if not (match[2] and _FIELD_NAME.fullmatch(match[1])):
                yield from _split_json_string(match[1], match.start(1), json_depth + 1)
        return
    code_indexes = {index for match in _INTRODUCED_CODE_BLOCK.finditer(text) for index in range(*match.span())}
    start = 0
    for end in [*(match.end() for match in _SENTENCE_END.finditer(text) if match.end() not in code_indexes), len(text)]:
        for chunk in _BOUNDED_CHUNK.finditer(text, start, end):
            yield chunk.start(), chunk.start() + len(chunk[0].rstrip())
        start = end


def _split_json_string(escaped_text: str, offset: int, json_depth: int) -> Iterator[Span]:
    source_indexes = [*(match.start() for match in _JSON_CHARACTER.finditer(escaped_text)), len(escaped_text)]
    for start, end in split_sentences(json.loads(f'"{escaped_text}"'), json_depth):
        yield offset + source_indexes[start], offset + source_indexes[end]


def _is_json_value(text: str) -> bool:
    if not text.startswith(("{", "[", '"')):
        return False
    try:
        json.loads(text, parse_int=str)  # int() rejects a literal of more than 4,300 digits
    except (ValueError, RecursionError):
        return False
    return True
