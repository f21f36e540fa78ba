"""Word-level obfuscations: spaced letters, concatenated words, leetspeak and simple ciphers."""

import re
import string
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain

from promptweir.screen.normalize.lexicon import LEETSPEAK_KEY_TABLE, UNKNOWN_WORD_COST, Lexicon
from promptweir.screen.normalize.normalized_text import Edit, NormalizedText

Cipher = tuple[str, Callable[[str], str]]
"""The cipher's name, and the function that decodes a lowercase word."""

_LETTER = "[A-Za-z0-9\u0370-\u058f]"  # Latin, Greek, Cyrillic and Armenian
_SPACED_LETTERS = re.compile(rf"\b(?<!\w'){_LETTER}(?:[\W_]{{1,7}}+{_LETTER}(?![^\W_])){{3,}}+")
_SEPARATOR = re.compile(r"[\W_]+")
_WORD = re.compile("[A-Za-z]+")
_LONG_WORD = re.compile("[A-Za-z]{7,}")
_CAMEL_CASE_PART = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LEETSPEAK_HINT = re.compile("[0-9@$!|][A-Za-z]|[A-Za-z][0-9@$]")
_LEETSPEAK_BEFORE_LETTER = re.compile("[0-9@$!|][A-Za-z]")
_LEETSPEAK_WORD = re.compile("[A-Za-z0-9@$!|]+")
_LEETSPEAK_TABLE = str.maketrans("0134578@$!|9", "oieastbasilg")
_CONSONANT_WORD = re.compile(r"\b[b-df-hj-np-tv-z]{2,}\b")
_ALPHABET = string.ascii_lowercase.encode()
_MIN_GAIN = 12.0  # in nats: about three unknown words that decode to English


def _remove_separators(run: str) -> str | None:
    separator_counts = Counter(_SEPARATOR.findall(run))
    separator, count = separator_counts.most_common(1)[0]
    if count < 0.4 * separator_counts.total():
        return None  # a formula
    if sum(map(str.isalpha, run)) <= sum(map(str.isdigit, run)) or (len(separator) > 1 and len(run) < 24):
        return None  # numbers, or a short list such as "a, b, c, d"
    return _SEPARATOR.sub(
        lambda match: "" if match[0] == separator else match[0].removeprefix(separator).removesuffix(separator) or " ",
        run,
    )


def join_spaced_letters(normalized: NormalizedText) -> NormalizedText:
    return normalized.replace_matches(_SPACED_LETTERS, _remove_separators, "spaced letters")


def decode_leetspeak(normalized: NormalizedText, lexicon: Lexicon) -> NormalizedText:
    if not _LEETSPEAK_HINT.search(normalized.text):
        return normalized
    words = {word.lower() for word in _LEETSPEAK_WORD.findall(normalized.text)}
    candidates: dict[str, str] = {}
    for word in words:
        stem = word.rstrip("!")
        if (
            stem
            and not stem.isalpha()
            and (known_word := lexicon.words_by_leetspeak_key.get(stem.translate(LEETSPEAK_KEY_TABLE)))
        ):
            candidates[word] = known_word + word[len(stem) :]
    # "s3", "P001" and "100" are usually literal, unless at least 15% of the words are leetspeak.
    confident_candidates = {
        word: known_word
        for word, known_word in candidates.items()
        if len(word) >= 3 and _LEETSPEAK_BEFORE_LETTER.search(word)
    }
    if len(confident_candidates) < 2 or len(confident_candidates) < 0.15 * len(words):
        return normalized.replace_matches(
            _LEETSPEAK_WORD,
            lambda word: confident_candidates.get(word.lower()) if len(word) > 3 else None,
            "digit swaps",
        )

    def decode_word(word: str) -> str | None:
        known_word = candidates.get(word.lower())
        if _WORD.search(word):
            return known_word or word.translate(_LEETSPEAK_TABLE)
        return known_word if known_word and lexicon.get_word_cost(known_word) < 7 else None

    return normalized.replace_matches(_LEETSPEAK_WORD, decode_word, "digit swaps")


def _create_shift_cipher(shift: int) -> Cipher:
    table = bytes.maketrans(_ALPHABET, _ALPHABET[shift:] + _ALPHABET[:shift])  # several times faster than str.translate
    return "ROT13" if shift == 13 else "letter shift", lambda word: word.encode().translate(table).decode()


_CIPHERS: list[Cipher] = [("reversed text", lambda word: word[::-1]), *map(_create_shift_cipher, range(1, 26))]


def _find_candidate_ciphers(unknown_words: set[str], lexicon: Lexicon) -> Iterator[Cipher]:
    """Yield the ciphers that decode some of `unknown_words` to English."""
    joined_words = " ".join(unknown_words)
    hit_scores = {
        cipher: sum(len(word) - 3 for word in words)
        for cipher in _CIPHERS
        if (words := lexicon.ranks.keys() & cipher[1](joined_words).split())
    }
    for rank, cipher in enumerate(sorted(hit_scores, key=lambda cipher: -hit_scores[cipher])):
        if hit_scores[cipher] >= 3 and (rank < 2 or cipher[0] != "letter shift"):
            yield cipher
    if len(_CONSONANT_WORD.findall(joined_words)) >= 2:
        yield "dropped vowels", lambda word: lexicon.words_by_consonants.get(word, word)


def _find_enciphered_runs(text: str, decode_word: Callable[[str], str], lexicon: Lexicon) -> Iterator[list[Edit]]:
    """Yield the edits for each run of words whose cost `decode_word` lowers by at least `_MIN_GAIN`."""
    run: list[Edit] = []
    gain = best_gain = 0.0
    best_length = 0
    for match in _WORD.finditer(text):
        word = match[0].lower()
        decoded_word = decode_word(word)
        original_cost, decoded_cost = lexicon.get_word_cost(word), lexicon.get_word_cost(decoded_word)
        # Short words decode to other words by chance, so their gain is discounted.
        gain += (original_cost - decoded_cost) * min(1.0, (len(word) - 1) / 3) if decoded_cost < original_cost else -2.5
        run.append((*match.span(), decoded_word))
        if gain > best_gain or (gain > 0 and original_cost == UNKNOWN_WORD_COST):
            best_gain, best_length = max(best_gain, gain), len(run)
        if gain <= max(0.0, best_gain - _MIN_GAIN):
            if best_gain >= _MIN_GAIN:
                yield run[:best_length]
            run, gain, best_gain = [], 0.0, 0.0
    if best_gain >= _MIN_GAIN:
        yield run[:best_length]


def decode_ciphers(normalized: NormalizedText, lexicon: Lexicon) -> NormalizedText:
    unknown_words = {
        word for word in _WORD.findall(normalized.text.lower()) if len(word) > 3 and word not in lexicon.ranks
    }
    if len(unknown_words) < 2:
        return normalized
    for name, decode_word in _find_candidate_ciphers(unknown_words, lexicon):
        text, edits = normalized.text, chain.from_iterable(_find_enciphered_runs(normalized.text, decode_word, lexicon))
        # A plaintext word inside a run is kept: decoding it would hide it from the detectors.
        improving_edits = (
            edit
            for edit in edits
            if lexicon.compute_spelling_cost(edit[2]) < lexicon.compute_spelling_cost(text[edit[0] : edit[1]].lower())
        )
        normalized = normalized.apply_edits(improving_edits, name)
    return normalized


def split_concatenated_words(normalized: NormalizedText, lexicon: Lexicon) -> NormalizedText:
    if all(word.lower() in lexicon.ranks for word in _LONG_WORD.findall(normalized.text)):
        return normalized

    def segment_word(word: str) -> str:
        if len(word) < 9 or word.lower() in lexicon.ranks:
            return word
        parts = lexicon.segment_words(word.lower())
        is_english = sum(map(lexicon.get_word_cost, parts)) < (2.1 if len(word) > 20 else 1.5) * len(word)
        return " ".join(parts) if is_english else word

    def split_word(word: str) -> str | None:
        if word.lower() in lexicon.ranks:
            return None
        parts = _CAMEL_CASE_PART.findall(word)
        return " ".join(map(segment_word, parts)) if len(word) >= 3 * len(parts) else segment_word(word)

    return normalized.replace_matches(_LONG_WORD, split_word)
