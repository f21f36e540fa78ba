r"""RE2 patterns in which `\b`, `\B`, `\w`, `\W`, `\d` and `\D` apply to every script.

RE2 defines these escapes for ASCII only and has no lookaround to emulate them. So each character of a non-ASCII text
is wrapped in two ASCII delimiters, chosen so that RE2's `\b` holds between two triples exactly at a Unicode word
boundary, and each atom of the pattern is rewritten to match one triple. Matching stays linear.

A word boundary also lies between a Latin word character and one of another script, and on both sides of each character
of a script that is written without spaces, such as Chinese or Thai.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from promptweir.screen.normalize.normalized_text import CharacterTable, Span
from promptweir.screen.patterns import PatternSet, compile_pattern

_NON_WORD, _LATIN, _OTHER_SCRIPT, _UNSPACED_SCRIPT = "0123"
_UNSPACED_SCRIPT_NAME = re.compile("CJK|IDEOGRAPHIC|HIRAGANA|KATAKANA|THAI|LAO|KHMER|MYANMAR|TIBETAN")
_ESCAPE = r"\\(?:[pPx]\{[^}]*\}|[pP].|x..|[0-7]{1,3}|.)"
_PATTERN_TOKEN = re.compile(
    r"\\Q(?P<quoted>.*?)(?:\\E|\Z)"
    r"|(?P<operator>\\[bBAz]|\(\?P?<\w+>|\(\?[a-zA-Z-]*[:)]|\{\d+(?:,\d*)?\}|[()|*+?^$])"
    rf"|(?P<character_class>\[\^?+\]?+(?:\[:\^?\w+:\]|{_ESCAPE}|[^\]])*+\])"
    rf"|{_ESCAPE}|.",
    re.DOTALL,
)
_CLASS_ESCAPES = {
    r"\w": r"\pL\pM\pN\w",
    r"\W": r"\p{Pd}\p{Ps}\p{Pe}\p{Pi}\p{Pf}\p{Po}\pS\pZ\pC",
    r"\d": r"\p{Nd}",
    r"\D": r"\P{Nd}",
}
# The leading delimiter identifies word characters, which compiles to a far smaller program than `\pL`.
_WORD_TRIPLES = {r"\w": r"(?:[_-](?s:.)\C)", r"\W": r"(?:[ \n](?s:.)\C)"}


def has_ascii_only_escape(pattern: str) -> bool:
    return any(escape[1] in "bBwWdD" for escape in re.findall(_ESCAPE, pattern))


class UnicodePatternSet(PatternSet):
    def __init__(self, patterns: Sequence[str]) -> None:
        super().__init__(patterns)
        # The prefix aligns the match to a triple.
        self._triple_patterns = [
            rf"(?:\C(?s:.)\C)*?({_PATTERN_TOKEN.sub(_rewrite_token, pattern)})" for pattern in patterns
        ]
        self._triple_set = PatternSet([rf"\A{pattern}" for pattern in self._triple_patterns])

    def find_matching_indexes(self, text: str) -> list[int]:
        if text.isascii():
            return super().find_matching_indexes(text)
        return self._triple_set.find_matching_indexes(_add_delimiters(text))

    def iterate_spans(self, index: int, text: str) -> Iterator[Span]:
        if text.isascii():
            yield from super().iterate_spans(index, text)
            return
        pattern, data = compile_pattern(self._triple_patterns[index]), _add_delimiters(text).encode()
        byte_offset = end = 0
        while match := pattern.match(data, byte_offset):
            end += len(match[0].decode()) // 3
            yield end - len(match[1].decode()) // 3, end
            if match.end() == byte_offset:
                return
            byte_offset = match.end()


def _rewrite_token(token: re.Match[str]) -> str:
    if token["operator"]:
        return token[0]
    if token["quoted"] is not None:
        return "".join(rf"(?:\C\x{{{ord(character):x}}}\C)" for character in token["quoted"])
    if token[0] in _WORD_TRIPLES:
        return _WORD_TRIPLES[token[0]]
    atom = re.sub(_ESCAPE, lambda escape: _CLASS_ESCAPES.get(escape[0], escape[0]), token[0])
    return rf"(?:\C{atom}\C)"


def _classify_character(character: str) -> str:
    if character != "_" and unicodedata.category(character)[0] not in "LMN":
        return _NON_WORD
    name = unicodedata.name(character, "")
    if character.isascii() or "LATIN" in name:
        return _LATIN
    return _UNSPACED_SCRIPT if _UNSPACED_SCRIPT_NAME.search(name) else _OTHER_SCRIPT


_CHARACTER_CLASSES = CharacterTable(_classify_character)


def _add_delimiters(text: str) -> str:
    """Wrap each character in two delimiters. Of the two that meet at a word boundary, exactly one is "_"."""
    code_points = np.frombuffer(text.encode("utf-32-le", errors="replace"), dtype="<u4")
    classes = np.frombuffer(f"{_NON_WORD}{text.translate(_CHARACTER_CLASSES)}{_NON_WORD}".encode(), dtype=np.uint8)
    previous_classes, current_classes, next_classes = classes[:-2], classes[1:-1], classes[2:]
    is_word = current_classes != ord(_NON_WORD)
    triples = np.full((len(text), 3), ord(" "), dtype="<u4")
    triples[code_points == ord("\n")] = ord("\n")  # preserves `^` and `$` in multiline mode
    triples[:, 1] = code_points
    triples[is_word, 0] = ord("-")
    triples[is_word & (previous_classes == ord(_NON_WORD)), 0] = ord("_")
    triples[is_word & ((next_classes != current_classes) | (current_classes == ord(_UNSPACED_SCRIPT))), 2] = ord("_")
    return triples.tobytes().decode("utf-32-le")
