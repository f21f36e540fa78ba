"""The second stage: a transformer encoder that scores each token, with a head at each exit layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import BertConfig, BertModel

from training.screen.config import END_ID, MASK_ID, START_ID
from training.screen.models.heads import convert_linear_head, create_head, extend_outputs
from training.screen.optimization import Batch, compute_masked_loss

TOKEN_DROPOUT = 0.03
LAYER_DECAY = 0.9
HEAD_LEARNING_RATE = 1e-3


class EncoderClassifier(nn.Module):
    """Word embeddings stay frozen, which preserves the alignment between languages."""

    def __init__(self, weights: dict[str, Tensor], exit_layers: tuple[int, ...], frozen_layer_count: int) -> None:
        """`weights` is the result of `recover_encoder_weights`."""
        super().__init__()
        vocabulary_size, width = weights["embeddings.word_embeddings.weight"].shape
        config = BertConfig(
            vocab_size=vocabulary_size,
            hidden_size=width,
            num_hidden_layers=exit_layers[-1],
            num_attention_heads=int(weights["attention_head_count"]),
            intermediate_size=len(weights["encoder.layer.0.intermediate.dense.bias"]),
            max_position_embeddings=len(weights["embeddings.position_embeddings.weight"]),
            type_vocab_size=1,
            hidden_dropout_prob=0.0,  # dropout costs a third of the time on a CPU
            attention_probs_dropout_prob=0.0,
        )
        self.encoder = BertModel(config, add_pooling_layer=False).requires_grad_(False)
        self.encoder.load_state_dict({name: weights[name] for name in self.encoder.state_dict()})
        self.encoder.encoder.layer[frozen_layer_count:].requires_grad_(True)
        self.exit_layers = exit_layers
        exit_state = {"0.weight": weights["exit.0.weight"], "0.bias": weights["exit.0.bias"]}
        exit_state["2.weight"], exit_state["2.bias"] = extend_outputs(weights["exit.2.weight"], weights["exit.2.bias"])
        self.heads = nn.ModuleList(create_head(width, len(exit_state["0.bias"])) for _ in exit_layers[:-1])
        for head in self.heads:
            head.load_state_dict(exit_state)
        self.heads.append(convert_linear_head(weights["head.weight"], weights["head.bias"]))

    def compute_states(self, ids: Tensor, lengths: Tensor) -> list[Tensor]:
        """Return the text's states at each exit layer, each of shape [batch, tokens, width]."""
        framed = functional.pad(functional.pad(ids, (1, 0), value=START_ID), (0, 1))
        framed = framed.scatter(1, lengths[:, None] + 1, END_ID)
        attention_mask = torch.arange(framed.shape[1], device=ids.device) < lengths[:, None] + 2
        states = self.encoder(framed, attention_mask=attention_mask, output_hidden_states=True).hidden_states
        return [states[layer][:, 1:-1] for layer in self.exit_layers]

    def forward(self, ids: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return window logits [exits, batch, heads] and token logits [exits, batch, tokens, heads].

        A window's logit is the softmax-weighted mean of its tokens' logits.
        """
        *exit_states, last_states = self.compute_states(ids, lengths)
        states = [*(state.detach() for state in exit_states), last_states]
        token_logits = torch.stack([head(state) for head, state in zip(self.heads, states, strict=True)])
        is_padding = (torch.arange(ids.shape[1], device=ids.device) >= lengths[:, None])[..., None]
        return (token_logits.masked_fill(is_padding, -1e4).softmax(2) * token_logits).sum(2), token_logits

    def compute_loss(self, batch: Batch) -> Tensor:
        ids = batch.ids.masked_fill(torch.rand_like(batch.ids, dtype=torch.float32) < TOKEN_DROPOUT, MASK_ID)
        logits, token_logits = self(ids, batch.lengths)
        # An early exit learns to predict the last head's output, on every head.
        loss = compute_masked_loss(logits[-1], batch.targets).sum()
        loss = loss + 0.2 * compute_masked_loss(logits[:-1], logits[-1].detach().sigmoid()).sum()
        # Where the payload's span is known, each token has a target too, so that evidence can point at the payload.
        positions, (start, end) = torch.arange(ids.shape[1], device=ids.device), batch.payload_spans.T[..., None]
        token_targets = batch.targets[:, None] * ((positions >= start) & (positions < end))[..., None]
        has_target = ((positions < batch.lengths[:, None]) & (end > 0))[..., None]
        token_losses = compute_masked_loss(token_logits, token_targets.masked_fill(~has_target, torch.nan))
        token_losses = (token_losses.sum((2, 3)) / batch.lengths).sum(1)
        return loss + token_losses[-1] + 0.1 * token_losses[:-1].sum()

    def create_parameter_groups(self, learning_rate: float) -> list[dict]:
        groups = [
            {"params": list(layer.parameters()), "initial_lr": learning_rate * LAYER_DECAY**depth}
            for depth, layer in enumerate(reversed(self.encoder.encoder.layer))
            if next(layer.parameters()).requires_grad
        ]
        return [*groups, {"params": list(self.heads.parameters()), "initial_lr": HEAD_LEARNING_RATE}]
