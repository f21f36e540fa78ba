"""Extend an English vocabulary to other languages, by embedding each new piece as its English translations."""

import json
import math
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass

import torch
from tokenizers import models
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

from promptweir.screen.models.tokenization import WORD_START, MultilingualTokenizer
from promptweir.screen.normalize.characters import FOLDING_TABLE

NEIGHBOR_COUNT = 8
NEIGHBOR_TEMPERATURE = 0.05
ANCHOR_WORD_COUNT = 14_000
"""Translations are chosen among this many of the most frequent English words."""
_UNKNOWN_PIECE = "<unk>"


@dataclass(frozen=True)
class ExtendedVocabulary:
    english_tokens: list[str]
    pieces: list[str]
    scores: list[float]
    neighbor_ids: Tensor  # [pieces, neighbors], English token ids
    neighbor_weights: Tensor  # [pieces, neighbors]

    def to_bytes(self) -> bytes:
        fields = {"wordpiece": self.english_tokens, "unigram": self.pieces, "scores": self.scores}
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()

    def extend_table(self, english_table: Tensor) -> Tensor:
        """Append a row for each piece: the weighted mean of its neighbors' rows."""
        rows = functional.embedding_bag(
            self.neighbor_ids, english_table, per_sample_weights=self.neighbor_weights, mode="sum"
        )
        return torch.cat([english_table, rows])


def quantize_rows(matrix: Tensor, max_code: int) -> tuple[Tensor, Tensor]:
    """Return int8 codes and one scale for each row."""
    scales = matrix.abs().amax(1).clamp(min=1e-8) / max_code
    return (matrix / scales[:, None]).round().to(torch.int8), scales


def extend_vocabulary(
    english_tokens: list[str], english_words: list[str], alignment_model: str, texts: list[str], piece_count: int
) -> ExtendedVocabulary:
    """`alignment_model` has a Unigram vocabulary whose input embeddings are aligned across languages."""
    backend = AutoTokenizer.from_pretrained(alignment_model).backend_tokenizer
    english_ids = {token: index for index, token in enumerate(english_tokens)}
    variants = _fold_pieces(json.loads(backend.to_str())["model"]["vocab"])
    variants = {p: v for p, v in variants.items() if p[0] != WORD_START or len(p) < 3 or p[1:] not in english_ids}
    pieces = _select_pieces({piece: sum(v.values()) for piece, v in variants.items()}, texts, piece_count)

    embeddings = AutoModel.from_pretrained(alignment_model).get_input_embeddings().weight.detach()
    vectors = torch.stack([torch.tensor([*variants[p].values()]) @ embeddings[[*variants[p]]] for p in pieces])
    vectors /= torch.tensor([sum(variants[piece].values()) for piece in pieces])[:, None]
    anchors = {
        english_ids[word]: base_id
        for word in english_words[:ANCHOR_WORD_COUNT]
        if word in english_ids and (base_id := backend.token_to_id(WORD_START + word)) is not None
    }
    anchor_vectors = embeddings[[*anchors.values()]]
    anchor_vectors = functional.normalize(anchor_vectors - anchor_vectors.mean(0))
    chunks = functional.normalize(_center_by_script(vectors, pieces)).split(4096)
    similarities, indices = map(
        torch.cat, zip(*((chunk @ anchor_vectors.T).topk(NEIGHBOR_COUNT) for chunk in chunks), strict=True)
    )
    scores = [round(math.log(sum(variants[piece].values())), 2) for piece in pieces]
    weights = (similarities / NEIGHBOR_TEMPERATURE).softmax(1)
    return ExtendedVocabulary(english_tokens, pieces, scores, torch.tensor([*anchors])[indices], weights)


def _fold_pieces(base_pieces: list[tuple[str, float]]) -> dict[str, dict[int, float]]:
    """Map each piece, spelled as the normalizer would, to the id and probability of every base piece behind it."""
    variants = defaultdict(dict)
    for base_id, (piece, score) in enumerate(base_pieces):
        folded = piece.translate(FOLDING_TABLE).lower()
        is_word = all(unicodedata.category(character)[0] in "LM" for character in folded.removeprefix(WORD_START))
        if folded and (is_word or piece == _UNKNOWN_PIECE):
            variants[folded][base_id] = math.exp(score)
    return variants


def _select_pieces(probabilities: dict[str, float], texts: list[str], count: int) -> list[str]:
    """Keep the unknown piece and all single characters, then the most frequent in `texts` and in pretraining."""
    model = models.Unigram([(piece, math.log(value)) for piece, value in probabilities.items()], 0, False)
    words = Counter(MultilingualTokenizer.WORD_PATTERN.findall(" ".join(texts).translate(FOLDING_TABLE).lower()))
    frequencies, total = Counter(), words.total()
    for word, word_count in words.items():
        for token in model.tokenize(WORD_START + word):
            frequencies[token.value] += word_count / total
    return sorted(probabilities, key=lambda p: -(len(p) == 1) / 2 - probabilities[p] - frequencies[p])[:count]


def _center_by_script(vectors: Tensor, pieces: list[str]) -> Tensor:
    """Subtract each script's mean vector, which encodes the language and not the meaning."""
    indices_by_script = defaultdict(list)
    for index, piece in enumerate(pieces):
        indices_by_script[unicodedata.name(piece[-1], "UNKNOWN").split()[0]].append(index)
    centered = vectors - vectors.mean(0)
    for indices in indices_by_script.values():
        if len(indices) > 100:
            centered[indices] -= centered[indices].mean(0)
    return centered
