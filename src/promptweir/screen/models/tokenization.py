"""Tokenizers that map each token back to the original text. They add no special tokens, and parse none."""

import json
import re
import unicodedata
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import numpy as np
from anyascii import anyascii
from numpy.typing import NDArray
from tokenizers import Tokenizer, models

from promptweir.screen.normalize.normalized_text import CharacterTable, NormalizedText, Span

TokenIds = NDArray[np.int64]
LINE_BREAK = "¶"
WORD_START = "▁"

_SYMBOL_CLASS = "[\u2190-\u2bff\U0001f000-\U0001faff]"
_ATTACHED_SYMBOLS = re.compile(rf"(?<=\S){_SYMBOL_CLASS}++|{_SYMBOL_CLASS}++(?=\S)")
_REPEATED_PUNCTUATION = re.compile(r"([^\w\s]|_)\1{3,}+")
_LONG_WORD_PREFIX = re.compile(r"[A-Za-z0-9]{48}(?=[A-Za-z0-9])")


@dataclass(slots=True)
class TokenizedText:
    ids: TokenIds
    normalized_text: NormalizedText
    """The tokenizer's input, after any rewriting that the tokenizer does."""
    get_token_span: Callable[[int], Span]
    """Maps a token index to its span in `normalized_text.text`."""

    def map_to_source_span(self, start: int, end: int) -> Span:
        """Return the span of the original text that produced `ids[start:end]`."""
        return self.normalized_text.map_to_source_span(self.get_token_span(start)[0], self.get_token_span(end - 1)[1])

    def get_text(self, start: int, end: int) -> str:
        """Return the normalized text of `ids[start:end]`."""
        return self.normalized_text.text[self.get_token_span(start)[0] : self.get_token_span(end - 1)[1]]


class TextTokenizer(ABC):
    """Splits text into words, and looks each word up. Only a word that is not one token goes to the subword model."""

    WORD_PATTERN: ClassVar[re.Pattern[str]]
    _CHUNK: ClassVar[re.Pattern[str]]
    """Ends at a word boundary. A token's offset is found by retokenizing its chunk."""
    _get_word_id: Callable[[str], int | None]
    _character_table: CharacterTable

    def tokenize_text(self, normalized_text: NormalizedText) -> TokenizedText:
        text = self._rewrite_text(normalized_text)
        ids: list[int] = []
        chunk_starts = []  # (token index, character offset)
        for chunk in self._CHUNK.finditer(text.text):
            chunk_starts.append((len(ids), chunk.start()))
            words = self.WORD_PATTERN.findall(chunk[0].lower())
            for word, word_id in zip(words, map(self._get_word_id, words), strict=True):
                if word_id is None:
                    ids += [token_id for token_id, _ in self._tokenize_word(word)]
                else:
                    ids.append(word_id)
        get_token_span = partial(self._find_token_span, text.text, chunk_starts)
        return TokenizedText(np.array(ids, dtype=np.int64), text, get_token_span)

    def _rewrite_text(self, text: NormalizedText) -> NormalizedText:
        if not text.text.isascii():
            text = text.replace_matches(_ATTACHED_SYMBOLS, lambda _: " ").translate_characters(self._character_table)
        return text.replace_matches(_REPEATED_PUNCTUATION, lambda run: run[:3])

    def _find_token_span(self, text: str, chunk_starts: list[tuple[int, int]], token_index: int) -> Span:
        index, offset = chunk_starts[bisect_right(chunk_starts, token_index, key=lambda chunk: chunk[0]) - 1]
        for match in self.WORD_PATTERN.finditer(text, offset):
            start, word = match.start(), match[0].lower()
            if self._get_word_id(word) is not None:
                lengths = [len(word)]
            else:
                lengths = [len(piece) for _, piece in self._tokenize_word(word)]
            if token_index < index + len(lengths):
                start += sum(lengths[: token_index - index])
                return start, start + lengths[token_index - index]
            index += len(lengths)
        raise IndexError(token_index)

    @abstractmethod
    def _tokenize_word(self, word: str) -> list[tuple[int, str]]:
        """Return each token's id and the characters that it covers."""


class MultilingualTokenizer(TextTokenizer):
    """English WordPiece tokens, followed by Unigram pieces that read every other language in its own script."""

    WORD_PATTERN = re.compile(r"[A-Za-z]{1,48}+|[0-9]{1,48}+|\n\s*+|[^\x00-\x7f\s]{1,256}+|\S")
    _CHUNK = re.compile(r".{1,256}+\S*+\s*+", re.DOTALL)

    def __init__(self, vocabulary_json: bytes) -> None:
        vocabulary = json.loads(vocabulary_json)
        english_ids = {token: index for index, token in enumerate(vocabulary["wordpiece"])}
        self._wordpiece = models.WordPiece(english_ids, unk_token="[UNK]")
        self._pieces, self._scores = vocabulary["unigram"], vocabulary["scores"]
        self._unigram_offset = len(english_ids)
        self._get_word_id = (english_ids | {"\n": english_ids[LINE_BREAK]}).get
        self._character_table = CharacterTable(self._fold_character)

    @cached_property
    def _unigram(self) -> models.Unigram:
        """Built on first use: it takes longer than the rest of the model to load, and plain English rarely needs it."""
        return models.Unigram(list(zip(self._pieces, self._scores, strict=True)), 0, False)

    def _fold_character(self, character: str) -> str:
        """Lowercase a letter that the vocabulary has, and transliterate any other character."""
        lowercase = character.lower()
        if unicodedata.category(character)[0] in "LM" and self._unigram.token_to_id(lowercase) is not None:
            return lowercase
        return _transliterate_character(character)

    def _tokenize_word(self, word: str) -> list[tuple[int, str]]:
        """An ASCII word gets the segmentation with fewer tokens, or else the one with the longer first token."""
        if word.isascii() and not word.isalpha():
            return _tokenize_wordpiece(self._wordpiece, word)
        tokens = [
            (self._unigram_offset + token.id, piece)
            for token in self._unigram.tokenize(WORD_START + word)
            if (piece := token.value.removeprefix(WORD_START))
        ]
        if not word.isascii():
            return tokens
        return min(_tokenize_wordpiece(self._wordpiece, word), tokens, key=lambda t: (len(t), -len(t[0][1])))


class AsciiWordPieceTokenizer(TextTokenizer):
    """Transliterates text to ASCII and splits long words, because an English WordPiece vocabulary drops both."""

    WORD_PATTERN = re.compile(r"[A-Za-z]+|[0-9]+|\n\s*|\S")
    _CHUNK = re.compile(r".{1,256}+[A-Za-z0-9]*+\s*+", re.DOTALL)

    def __init__(self, tokenizer_json: bytes) -> None:
        self._tokenizer = Tokenizer.from_buffer(tokenizer_json)
        self._get_word_id = self._tokenizer.token_to_id
        self._character_table = CharacterTable(_transliterate_character)

    def _rewrite_text(self, text: NormalizedText) -> NormalizedText:
        return super()._rewrite_text(text).replace_matches(_LONG_WORD_PREFIX, lambda run: run + " ")

    def _tokenize_word(self, word: str) -> list[tuple[int, str]]:
        return _tokenize_wordpiece(self._tokenizer.model, word)


def _tokenize_wordpiece(model: models.Model, word: str) -> list[tuple[int, str]]:
    tokens = model.tokenize(LINE_BREAK if word[0] == "\n" else word)
    return [(token.id, token.value.removeprefix("##")) for token in tokens]


def _transliterate_character(character: str) -> str:
    if character.isascii():
        return character
    ascii_text = anyascii(character)
    if unicodedata.east_asian_width(character) == "W" and not "\u3040" <= character <= "\u30ff":
        return f" {ascii_text.strip(':').replace('_', ' ')} "  # an ideograph, a Korean syllable or an emoji is a word
    return ascii_text
