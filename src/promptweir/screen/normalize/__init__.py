"""Decodes obfuscations, so that the detectors score the content of a text and not its encoding."""

from dataclasses import replace

from promptweir.screen.normalize.characters import HIDDEN_TEXT, REPLACEMENT_CHARACTER, HiddenTextMode, fold_characters
from promptweir.screen.normalize.encodings import decode_one_level
from promptweir.screen.normalize.lexicon import Lexicon
from promptweir.screen.normalize.normalized_text import NormalizedText
from promptweir.screen.normalize.word_obfuscation import (
    decode_ciphers,
    decode_leetspeak,
    join_spaced_letters,
    split_concatenated_words,
)

__all__ = ["MAX_ENCODING_DEPTH", "Lexicon", "NormalizedText", "get_unchecked_reason", "normalize_text"]

MAX_ENCODING_DEPTH = 6
_DEPTH_EXCEEDED = "encodings nested too deeply"
_MIN_UNREADABLE_CHARACTERS = 4  # fewer, such as one private-use icon, cannot encode a message


def normalize_text(text: str, lexicon: Lexicon) -> list[NormalizedText]:
    """Return one normalized text or, if `text` contains hidden text, one for each distinct `HiddenTextMode` result."""
    visible_text = _normalize_with_mode(text, lexicon, HiddenTextMode.STRIP)
    if HIDDEN_TEXT not in visible_text.obfuscations:
        return [visible_text]
    variants = (_normalize_with_mode(text, lexicon, mode) for mode in (HiddenTextMode.INLINE, HiddenTextMode.EXTRACT))
    return list({variant.text.strip(): variant for variant in (visible_text, *variants)}.values())


def get_unchecked_reason(normalized_texts: list[NormalizedText]) -> str | None:
    """Return why some of the text could not be decoded, or None if all of it was."""
    for normalized in normalized_texts:
        if _DEPTH_EXCEEDED in normalized.obfuscations:
            return _DEPTH_EXCEEDED
        if normalized.text.count(REPLACEMENT_CHARACTER) >= _MIN_UNREADABLE_CHARACTERS:
            return "characters with no known meaning"
    return None


def _normalize_with_mode(text: str, lexicon: Lexicon, mode: HiddenTextMode) -> NormalizedText:
    normalized, retained_runs = fold_characters(NormalizedText(text), mode, lexicon), set[str]()
    for _ in range(MAX_ENCODING_DEPTH + 1):
        decoded = decode_one_level(normalized, retained_runs)
        if decoded is normalized and (decoded := join_spaced_letters(normalized)) is normalized:
            break
        normalized = fold_characters(decoded, mode, lexicon)
    else:
        normalized = replace(normalized, obfuscations=normalized.obfuscations | {_DEPTH_EXCEEDED})
    return split_concatenated_words(decode_ciphers(decode_leetspeak(normalized, lexicon), lexicon), lexicon)
