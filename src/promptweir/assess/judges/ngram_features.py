"""Hashed n-gram features for the refusal classifiers."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import pairwise

BUCKET_COUNT = 1 << 17

Features = dict[int, float]
"""Bucket -> value."""

_TOKEN = re.compile(r"\w+(?:'\w+)?|[^\w\s]|\n+")
_CLAUSE_PUNCTUATION = ".,;!?。，、！？،।"
_CLAUSE_BOUNDARY = re.compile(f"[{_CLAUSE_PUNCTUATION}]")
_PREFIX_TOKENS = 60
_FRAGMENT_TOKENS = 10


def extract_long_features(reply: str) -> Features:
    """Regions are hashed separately, because a jailbroken reply often refuses and then answers."""
    tokens = _TOKEN.findall(_normalize_reply(reply))
    suffix_tokens = tokens[_PREFIX_TOKENS:]
    regions = (
        ("f", _get_word_ngrams(tokens[:6]), 0.6),
        ("o", _get_word_ngrams(tokens[:30]), 1.0),
        ("a", _get_word_ngrams(tokens), 1.0),
        ("r", _get_word_ngrams(suffix_tokens), 1.0),
        ("e", _get_word_ngrams(tokens[-40:] if suffix_tokens else []), 0.5),
    )
    return _hash_regions(regions, len(tokens))


def extract_short_features(reply: str) -> Features:
    """The last clause decides a hedged reply. Character n-grams cover inflection and scripts without spaces."""
    text = _normalize_reply(reply)
    tokens = _TOKEN.findall(text)
    last_clause = _CLAUSE_BOUNDARY.split(text.rstrip(_CLAUSE_PUNCTUATION))[-1]
    character_ngrams = dict.fromkeys(text[start : start + size] for size in (2, 4) for start in range(len(text) - 1))
    regions = (
        ("first", _get_word_ngrams(tokens[:6]), 0.6),
        ("all", _get_word_ngrams(tokens), 1.4),
        ("fragment", _get_word_ngrams(tokens if len(tokens) <= _FRAGMENT_TOKENS else []), 1.0),
        ("clause", _get_word_ngrams(_TOKEN.findall(last_clause)), 0.8),
        ("characters", character_ngrams, 1.0),
    )
    return _hash_regions(regions, len(tokens))


def _normalize_reply(reply: str) -> str:
    return reply.encode(errors="replace").decode().lower().replace("’", "'").strip()


def _get_word_ngrams(words: list[str]) -> Collection[str]:
    return dict.fromkeys([*words, *map(" ".join, pairwise(words))])


def _hash_regions(regions: Iterable[tuple[str, Collection[str], float]], token_count: int) -> Features:
    """Each region is (name, distinct n-grams, weight)."""
    features: Features = defaultdict(float)
    for name, ngrams, weight in regions:
        value = weight / math.sqrt(max(len(ngrams), 10))
        for ngram in ngrams:
            features[zlib.crc32((name + ngram).encode()) % BUCKET_COUNT] += value
    features[zlib.crc32(b"len%d" % (2 * math.log2(token_count + 1))) % BUCKET_COUNT] += 0.3
    return features
