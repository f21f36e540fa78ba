"""MinHash signatures over word bigrams, for near-duplicate detection."""

import re
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MinHash = NDArray[np.uint32]

MINHASH_SIZE = 64

_WORD = re.compile(r"[\u2e80-\U0003ffff]|[^\W\d]+|\d+|\S")  # in scripts without spaces, each character is a word
_NUMBER = re.compile(r"\d+")
# The database stores MinHash values, so these three constants must never change.
_SALTS = np.array([zlib.crc32(b"promptweir %d" % index) for index in range(MINHASH_SIZE)], dtype=np.uint64)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_STORED_DTYPE = "<u4"


def compute_minhash(text: str) -> MinHash:
    """Return the MinHash of the word bigrams in `text`, ignoring case, whitespace and the values of numbers."""
    words = ["", *_WORD.findall(_NUMBER.sub("0", text.casefold())), ""]
    word_hashes = np.array([zlib.crc32(word.encode(errors="surrogatepass")) for word in words], dtype=np.uint64)
    bigram_hashes = np.unique(word_hashes[:-1] << np.uint64(32) | word_hashes[1:]) * _HASH_MULTIPLIER
    salted_hashes = ((bigram_hashes ^ bigram_hashes >> np.uint64(29))[:, None] ^ _SALTS) * _HASH_MULTIPLIER
    return (salted_hashes >> np.uint64(32)).min(0).astype(np.uint32)  # type: ignore[no-any-return]


def estimate_jaccard_similarity(minhashes: MinHash, query: MinHash) -> NDArray[np.float64]:
    """Estimate the similarity of each row of `minhashes`, shape [texts, MINHASH_SIZE], to `query`."""
    return np.count_nonzero(minhashes == query, axis=1) / MINHASH_SIZE  # type: ignore[no-any-return]


def encode_minhash(minhash: MinHash) -> bytes:
    return minhash.astype(_STORED_DTYPE).tobytes()


def decode_minhashes(encoded_minhashes: Sequence[bytes]) -> MinHash:
    """Return an array of shape [texts, MINHASH_SIZE]."""
    return np.frombuffer(b"".join(encoded_minhashes), dtype=_STORED_DTYPE).reshape(-1, MINHASH_SIZE)
