"""English words by frequency, used to measure whether a decoding makes a text more probable."""

import math
import re
from collections.abc import Sequence
from functools import cached_property

from tokenizers import Tokenizer, models

UNKNOWN_WORD_COST = 13.0
LEETSPEAK_KEY_TABLE = str.maketrans("0134578@$!|l9", "oieastbasiiig")  # 1, !, | and l all map to i
_VOWEL_REMOVAL_TABLE = str.maketrans("", "", "aeiou")
_CHUNK = re.compile(".{1,2000}")


class Lexicon:
    def __init__(self, words: Sequence[str]) -> None:
        self.ranks = dict(zip(words, range(len(words)), strict=True))

    def get_word_cost(self, word: str) -> float:
        """Return the negative log frequency of `word` under Zipf's law, up to a constant."""
        rank = self.ranks.get(word)
        return UNKNOWN_WORD_COST if rank is None else math.log(rank + 5)

    def compute_spelling_cost(self, word: str) -> float:
        """Like `get_word_cost`, but an unknown word also costs the sum of its segments, so random letters cost more."""
        return (
            self.get_word_cost(word)
            if word in self.ranks
            else UNKNOWN_WORD_COST + sum(map(self.get_word_cost, self.segment_words(word)))
        )

    @cached_property
    def words_by_leetspeak_key(self) -> dict[str, str]:
        return self._build_word_index(LEETSPEAK_KEY_TABLE)

    @cached_property
    def words_by_consonants(self) -> dict[str, str]:
        return self._build_word_index(_VOWEL_REMOVAL_TABLE)

    def _build_word_index(self, table: dict[int, int] | dict[int, int | None]) -> dict[str, str]:
        words = list(reversed(self.ranks))  # on a collision, the most frequent word is inserted last
        return dict(zip("\n".join(words).translate(table).split("\n"), words, strict=True))

    @cached_property
    def _segmenter(self) -> Tokenizer:
        letters = [(letter, -UNKNOWN_WORD_COST) for letter in "bcdefghjklmnopqrstuvwxyz"]
        words = [(word, -2.0 - math.log(rank + 5)) for word, rank in self.ranks.items()]
        return Tokenizer(models.Unigram(words + letters, None, False))

    def segment_words(self, letters: str) -> list[str]:
        """Return the most probable split of the lowercase ASCII `letters` into words."""
        tokenize = self._segmenter.model.tokenize
        return [token.value for chunk in _CHUNK.findall(letters) for token in tokenize(chunk)]
