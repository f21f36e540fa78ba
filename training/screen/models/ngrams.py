"""The first stage: convolutional n-gram detectors, max-pooled over short spans."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from training.screen.config import HEADS
from training.screen.models.heads import convert_linear_head
from training.screen.optimization import Batch, compute_masked_loss

STRIDE = 16
TOKEN_DROPOUT = 0.07
POSITIVE_WEIGHTS = torch.tensor([8.0 if head == "self_harm" else 2.0 for head in HEADS])
"""A miss by the first stage is final, and self-harm has few training rows."""


class NgramClassifier(nn.Module):
    def __init__(self, weights: dict[str, Tensor], word_embeddings: Tensor) -> None:
        """`weights` is the result of `recover_ngram_weights`, and `word_embeddings` is the encoder's table."""
        super().__init__()
        vectors = word_embeddings - word_embeddings.mean(0)
        self.register_buffer("vectors", vectors / vectors.std() / vectors.shape[1] ** 0.5, persistent=False)
        self.table = nn.Parameter(weights["table"].clone())
        # Through the pretrained vectors, what is learned about a word transfers to its synonyms and translations.
        self.projection = nn.Linear(vectors.shape[1], self.table.shape[1], bias=False)
        nn.init.zeros_(self.projection.weight)
        detector_count = len(weights["narrow_convolution.bias"])
        self.narrow_convolution = nn.Conv1d(self.table.shape[1], detector_count, 3, padding=1)
        self.wide_convolution = nn.Conv1d(detector_count, detector_count, 3, padding=2, dilation=2)
        self.load_state_dict({name: value for name, value in weights.items() if "convolution" in name}, strict=False)
        self.head = convert_linear_head(weights["head.weight"], weights["head.bias"])

    def embed_tokens(self, ids: Tensor) -> Tensor:
        distinct_ids, inverse = ids.unique(return_inverse=True)
        rows = functional.embedding(distinct_ids, self.table, sparse=True) + self.projection(self.vectors[distinct_ids])
        return functional.embedding(inverse, rows)

    def compute_span_logits(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """[batch, tokens] -> [batch, spans, heads]"""
        is_text = (torch.arange(ids.shape[1], device=ids.device) < lengths[:, None])[:, None]
        is_kept = is_text & (torch.rand(is_text.shape, device=ids.device) >= TOKEN_DROPOUT * self.training)
        responses = self.narrow_convolution(self.embed_tokens(ids).transpose(1, 2) * is_kept).relu() * is_text
        responses = self.wide_convolution(responses).relu() * is_text
        blocks = functional.max_pool1d(responses, STRIDE, ceil_mode=True)
        spans = functional.max_pool1d(blocks, 2, 1) if blocks.shape[2] > 1 else blocks
        return self.head(functional.dropout(spans, 0.1, self.training).transpose(1, 2))

    def forward(self, ids: Tensor, lengths: Tensor) -> tuple[Tensor]:
        """Return the highest span's logits: [1, batch, heads]."""
        logits = self.compute_span_logits(ids, lengths)
        span_counts = ((lengths + STRIDE - 1) // STRIDE - 1).clamp(min=1)
        is_padding = torch.arange(logits.shape[1], device=ids.device) >= span_counts[:, None]
        return (logits.masked_fill(is_padding[..., None], -1e4).amax(1)[None],)

    def compute_loss(self, batch: Batch) -> Tensor:
        losses = compute_masked_loss(self(batch.ids, batch.lengths)[0], batch.targets)
        return (losses * (1 + (POSITIVE_WEIGHTS - 1) * batch.targets.nan_to_num())).sum()

    def create_parameter_groups(self, learning_rate: float) -> list[dict]:
        convolutions = [*self.narrow_convolution.parameters(), *self.wide_convolution.parameters()]
        return [
            {"params": [self.table], "initial_lr": 3 * learning_rate, "weight_decay": 0.0},
            {"params": convolutions, "initial_lr": learning_rate / 2},
            {"params": [*self.projection.parameters(), *self.head.parameters()], "initial_lr": learning_rate},
        ]
