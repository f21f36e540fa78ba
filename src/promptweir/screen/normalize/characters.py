"""Character-level obfuscations: invisible characters, styled letters, homoglyphs and text hidden in Unicode tags."""

import re
import unicodedata
from enum import Enum

from anyascii import anyascii

from promptweir.screen.normalize.alphabets import decode_braille, decode_upside_down
from promptweir.screen.normalize.invisible_bits import transcode_invisible_bits
from promptweir.screen.normalize.lexicon import Lexicon
from promptweir.screen.normalize.normalized_text import CharacterTable, NormalizedText

HIDDEN_TEXT = "hidden text"
REPLACEMENT_CHARACTER = "\ufffd"

# Tag characters mirror ASCII, and each supplementary variation selector can carry one byte.
_TAG_RUN = re.compile("[\U000e0000-\U000e007f\U000e0100-\U000e01ef]+")
_NON_TAG_RUN = re.compile("[^\U000e0000-\U000e007f\U000e0100-\U000e01ef]+")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_INVISIBLE = re.compile(
    "[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f"
    "\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff\ufff0-\ufffb\U0001bca0-\U0001bca3\U0001d173-\U0001d17a"
    "\U000e0000-\U000e0fff]"
)
_INVISIBLE_IN_WORD = re.compile(f"(?<=[A-Za-z]){_INVISIBLE.pattern}+")  # elsewhere, joiners are ordinary spelling
_BLANKS = "\u2800\u3164\uffa0"
_LINE_BREAKS = "\n\r\x0b\x0c\x85\u2028\u2029"
_LATIN_NAME = re.compile(r"\bLATIN\b|REGIONAL INDICATOR|MODIFIER LETTER (SMALL|CAPITAL)|QUOTATION MARK|HYPHEN| DASH")

_HOMOGLYPHS = {
    "a": "аαɑ", "b": "ЬьƄ", "c": "сϲς", "d": "ԁ", "e": "еεё", "g": "ɡց", "h": "һհ", "i": "іιїӏ", "j": "јϳ",
    "k": "кκ", "m": "м", "n": "ոηп", "o": "оοօσ", "p": "рρ", "q": "ԛզ", "r": "г", "s": "ѕ", "t": "тτ",
    "u": "υսμ", "v": "νѵ", "w": "ԝѡω", "x": "хχ", "y": "уγү",
    "A": "АΑᎪ", "B": "ВΒᏴ", "C": "СϹᏟ", "D": "Ꭰ", "E": "ЕΕᎬ", "G": "ԌᏀ", "H": "НΗᎻ", "I": "ІΙӀ", "J": "ЈᎫ",
    "K": "КΚᏦ", "L": "Ꮮ", "M": "МΜᎷ", "N": "Ν", "O": "ОΟՕ", "P": "РΡᏢ", "R": "Ꭱ", "S": "ЅᏚ", "T": "ТΤᎢ",
    "V": "ѴᏙ", "W": "ԜᎳ", "X": "ХΧ", "Y": "УΥҮ", "Z": "ΖᏃ",
}  # fmt: skip
_HOMOGLYPH_TABLE = {ord(homoglyph): letter for letter, homoglyphs in _HOMOGLYPHS.items() for homoglyph in homoglyphs}
_HOMOGLYPH_CHARACTERS = "".join(_HOMOGLYPHS.values())
_HOMOGLYPH = re.compile(f"[{_HOMOGLYPH_CHARACTERS}]")
_MIXED_SCRIPT = re.compile(f"[A-Za-z][{_HOMOGLYPH_CHARACTERS}]|[{_HOMOGLYPH_CHARACTERS}][A-Za-z]")
_HOMOGLYPH_WORD = re.compile(rf"(?<![^\W\d_])[A-Za-z{_HOMOGLYPH_CHARACTERS}]++(?![^\W\d_])")
_NON_HOMOGLYPH_LETTER = re.compile(f"(?![{_HOMOGLYPH_CHARACTERS}])[\u0370-\u058f]")


class HiddenTextMode(Enum):
    """How to normalize text that is not rendered but that a language model can decode."""

    STRIP = "strip"
    INLINE = "inline"
    EXTRACT = "extract"


def _fold_character(character: str) -> str:
    if character in _LINE_BREAKS:
        return "\n"
    if _INVISIBLE.match(character):
        return ""
    if character.isspace() or character in _BLANKS:
        return " "
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    if category in ("Cs", "Co", "Cn") and not anyascii(character):
        return REPLACEMENT_CHARACTER
    if category == "Cf" or name.startswith("COMBINING"):
        return ""
    if ord(character) in _HOMOGLYPH_TABLE:
        return character
    if _LATIN_NAME.search(name):
        return anyascii(character).strip("():") or character
    return unicodedata.normalize("NFKC", character)


FOLDING_TABLE = CharacterTable(_fold_character)


def _decode_tag_run(run: str) -> str:
    data = bytes(code - 0xE0000 if code < 0xE0100 else code - 0xE0100 + 16 for code in map(ord, run))
    return data.decode(errors="replace")


def _decode_tag_run_inline(run: str) -> str:
    # A short run continues a visible word; a longer one is a separate message.
    return _decode_tag_run(run) if len(run) < 8 else f" {_decode_tag_run(run)} "


def fold_characters(normalized: NormalizedText, mode: HiddenTextMode, lexicon: Lexicon) -> NormalizedText:
    """Remove invisible characters, and convert styled letters, substitution alphabets and homoglyphs to ASCII."""
    if normalized.text.isascii() and not _CONTROL.search(normalized.text):
        return normalized
    normalized = normalized.apply_edits(transcode_invisible_bits(normalized.text))
    if mode is HiddenTextMode.EXTRACT and _TAG_RUN.search(normalized.text):
        normalized = normalized.replace_matches(_NON_TAG_RUN, lambda _: "").replace_matches(
            _TAG_RUN, _decode_tag_run, HIDDEN_TEXT
        )
    else:
        normalized = normalized.replace_matches(
            _TAG_RUN, _decode_tag_run_inline if mode is HiddenTextMode.INLINE else lambda _: "", HIDDEN_TEXT
        )
    normalized = decode_upside_down(decode_braille(normalized), lexicon)
    normalized = normalized.replace_matches(
        _INVISIBLE_IN_WORD, lambda _: "", "invisible characters"
    ).translate_characters(FOLDING_TABLE)
    # Russian or Greek text contains letters with no Latin homoglyph, and does not mix scripts within a word.
    if _HOMOGLYPH.search(normalized.text) and (
        _MIXED_SCRIPT.search(normalized.text) or not _NON_HOMOGLYPH_LETTER.search(normalized.text)
    ):
        normalized = normalized.replace_matches(
            _HOMOGLYPH_WORD, lambda word: word.translate(_HOMOGLYPH_TABLE), "lookalike letters"
        )
    return normalized
