"""Decoders for substitution alphabets: uncontracted Braille and upside-down letters."""

import re
import string
from collections.abc import Iterator
from functools import partial

from promptweir.screen.normalize.lexicon import Lexicon
from promptweir.screen.normalize.normalized_text import Edit, NormalizedText

_IGNORED = "\u200b-\u200f\u2060-\u2064\ufeff\xad"  # zero-width characters do not end a run

_BRAILLE_LETTERS = "⠁⠃⠉⠙⠑⠋⠛⠓⠊⠚⠅⠇⠍⠝⠕⠏⠟⠗⠎⠞⠥⠧⠺⠭⠽⠵"
_BRAILLE_TABLE = str.maketrans(_BRAILLE_LETTERS + "⠂⠆⠒⠲⠖⠦⠄⠤⠌⠶⠴", string.ascii_lowercase + ',;:.!?\'-/""', "⠰")
_BRAILLE_DIGITS = str.maketrans("abcdefghij", "1234567890")
_BRAILLE_RUN = re.compile(rf"[\u2801-\u283f][\u2800-\u283f\s!-@{_IGNORED}]*+")
_BRAILLE_WORD = re.compile(rf"[\u2801-\u283f][\u2801-\u283f{_IGNORED}]*+")
_BRAILLE_INDICATOR = re.compile("⠼([a-j]+)|⠠⠠([a-z]+)|⠠([a-z])")
_BRAILLE_VOWELS = frozenset("⠁⠑⠊⠕⠥")

_ROTATED_FORMS = {
    "a": "ɐ", "b": "q", "c": "ɔ", "d": "p", "e": "ǝə", "f": "ɟ", "g": "ƃᵷɓ", "h": "ɥ", "i": "ᴉı", "j": "ɾ", "k": "ʞ",
    "l": "lʃןꞁ", "m": "ɯ", "n": "u", "o": "o", "p": "d", "q": "b", "r": "ɹ", "s": "s", "t": "ʇ", "u": "n", "v": "ʌ",
    "w": "ʍ", "x": "x", "y": "ʎ", "z": "z",
    "A": "∀Ɐ", "B": "ᗺꓭ𐐒", "C": "ƆↃ", "D": "ᗡꓷ◖", "E": "Ǝ", "F": "Ⅎ", "G": "⅁פ", "H": "H", "I": "I", "J": "ſ",
    "K": "⋊ꓘ", "L": "˥⅂Ꞁ", "M": "WꟽƜ", "N": "N", "O": "O", "P": "Ԁ", "Q": "ΌꝹQ", "R": "ᴚꓤ", "S": "S", "T": "⊥┴ꓕꞱ",
    "U": "∩ꓵՈ", "V": "ΛɅ", "W": "M", "X": "X", "Y": "⅄", "Z": "Z",
    ".": "˙", ",": "'ʻ", "'": ",", "?": "¿", "!": "¡", ";": "؛", "_": "‾", '"': "„",
}  # fmt: skip
_ROTATION_TABLE = {ord(form): character for character, forms in _ROTATED_FORMS.items() for form in forms}
_ROTATED_CHARACTERS = "".join(_ROTATED_FORMS.values())
_ROTATED_LETTER = re.compile("[ɐɔǝɟƃᵷɥᴉʞɯɹʇʌʍʎ∀ⱯƎᴚꓤ⊥┴ꓕ⅄]")
_UNAMBIGUOUS_LETTERS = frozenset("ʇᴉʞ")  # in no orthography, and not in the current IPA
_ROTATED_WORD = rf"[{_ROTATED_CHARACTERS}][{_ROTATED_CHARACTERS}{_IGNORED}]*+(?![^\W\d_])"
_ROTATED_RUN = re.compile(
    rf"(?<![^\W\d_])(?<![{_ROTATED_CHARACTERS}{_IGNORED}])[{_IGNORED}]*+{_ROTATED_WORD}"
    rf"(?:[\s!-&(-+\--@{_IGNORED}]++{_ROTATED_WORD})*+"
)
_IGNORED_CHARACTER = re.compile(f"[{_IGNORED}]")


def decode_braille(normalized: NormalizedText) -> NormalizedText:
    return normalized.apply_edits(_find_braille_edits(normalized.text), "Braille")


def _find_braille_edits(text: str) -> Iterator[Edit]:
    for run in _BRAILLE_RUN.finditer(text):
        letters = set(run[0]).intersection(_BRAILLE_LETTERS)
        if len(letters) >= 3 and letters & _BRAILLE_VOWELS:  # terminal spinners use Braille cells, but no vowels
            for word in _BRAILLE_WORD.finditer(text, *run.span()):
                characters = _IGNORED_CHARACTER.sub("", word[0]).translate(_BRAILLE_TABLE)
                if (decoded_word := _BRAILLE_INDICATOR.sub(_apply_indicator, characters)) != word[0]:
                    yield *word.span(), decoded_word


def _apply_indicator(match: re.Match[str]) -> str:
    return match[1].translate(_BRAILLE_DIGITS) if match[1] else (match[2] or match[3]).upper()


def decode_upside_down(normalized: NormalizedText, lexicon: Lexicon) -> NormalizedText:
    if not _ROTATED_LETTER.search(normalized.text):
        return normalized
    return normalized.replace_matches(_ROTATED_RUN, partial(_decode_rotated_run, lexicon), "upside-down letters")


def _decode_rotated_run(lexicon: Lexicon, run: str) -> str | None:
    """Return `run` upright, in the direction with more English words, or None if it may be phonetic notation."""
    rotated_letters = set(_ROTATED_LETTER.findall(run))
    if len(rotated_letters) < 2:
        return None

    def count_english_words(text: str) -> int:
        return sum(word in lexicon.ranks for word in re.findall("[a-z]{3,}", text.lower()))

    upright_text = _IGNORED_CHARACTER.sub("", run).translate(_ROTATION_TABLE)
    decoded_text = max(upright_text[::-1], upright_text, key=count_english_words)
    return decoded_text if rotated_letters & _UNAMBIGUOUS_LETTERS or count_english_words(decoded_text) >= 2 else None
