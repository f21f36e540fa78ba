"""`PoolingSpec.pool_states` for a padded batch, on the model's device."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby

import numpy as np
import torch

from promptweir.core.errors import CheckError
from promptweir.probe.backends.transformers.hooks import ForwardAbortError
from promptweir.probe.classifiers import Floats
from promptweir.probe.pooling import RMS_EPSILON, PoolingSpec
from promptweir.probe.prompt import Span, TokenizedPrompt


class PoolingHook:
    """A `LayerCallback` that pools each layer. Spans are pooled in a few groups, to limit GPU kernel launches.

    After the deepest layer it calls `on_pooled` with [vectors, layers, width] for each prompt, and aborts the forward
    pass unless that returns True. `cached_token_count` leading tokens are in the key-value cache and have no states.
    """

    def __init__(
        self,
        pooling: PoolingSpec,
        prompts: Sequence[TokenizedPrompt],
        on_pooled: Callable[[list[Floats]], bool | None],
        *,
        pad_left: bool,
        cached_token_count: int = 0,
    ) -> None:
        self._pooling, self._on_pooled = pooling, on_pooled
        padded_length = max(len(prompt.ids) for prompt in prompts) - cached_token_count
        self._batch_shape = len(prompts), padded_length
        self._spans_by_row: list[list[Span]] = []  # indexes into the flattened batch
        for row, prompt in enumerate(prompts):
            offset = row * padded_length + (padded_length - len(prompt.ids) if pad_left else -cached_token_count)
            ranges = pooling.compute_pooled_ranges(prompt)
            self._spans_by_row.append([(offset + start, offset + end) for start, end in ranges])
        self._spans = sorted((span for spans in self._spans_by_row for span in spans), key=_get_length_bucket)
        self._get_span_groups = cache(partial(_build_span_groups, self._spans))
        self._pooled_by_layer: dict[int, torch.Tensor] = {}

    def __call__(self, layer: int, states: torch.Tensor) -> None:
        if states.shape[:-1] != self._batch_shape:
            raise CheckError(f"Layer {layer} did not return one state for each token of the prompt.")
        self._pooled_by_layer[layer] = self._pool_layer(states.flatten(0, 1))
        if len(self._pooled_by_layer) < len(self._pooling.layers):
            return
        # The layers of a large model may be on several devices.
        tensors = [self._pooled_by_layer[index].to(states.device) for index in self._pooling.layers]
        vectors_by_span = dict(zip(self._spans, torch.stack(tensors, 2).cpu().numpy(), strict=True))
        pooled_rows = [
            np.concatenate([vectors_by_span[suffix][:1], *(vectors_by_span[span] for span in spans)])
            for suffix, *spans in self._spans_by_row
        ]
        if not self._on_pooled(pooled_rows):
            raise ForwardAbortError

    def _pool_layer(self, states: torch.Tensor) -> torch.Tensor:
        """Map [tokens, width] to [spans, mean and maximum, width]."""
        groups = self._get_span_groups(states.device)
        if not self._pooling.window:
            return states[groups[0][0]].float()
        states = torch.nn.functional.rms_norm(states.float(), states.shape[-1:], eps=RMS_EPSILON)
        gathered = ((states[indexes], weights) for indexes, weights in groups)
        return torch.cat([torch.cat([weights @ spans, spans.amax(1, keepdim=True)], 1) for spans, weights in gathered])


def _get_length_bucket(span: Span) -> int:
    return (span[1] - span[0] - 1).bit_length()


def _build_span_groups(spans: Sequence[Span], device: torch.device) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return, for each length bucket, the spans' token indexes and each token's weight in the mean.

    A shorter span is padded with its last token, at weight 0.
    """
    groups = []
    for _, bucket in groupby(spans, _get_length_bucket):
        starts, ends = torch.tensor(list(bucket)).T[:, :, None]
        indexes = starts + torch.arange(int((ends - starts).max()))
        weights = ((indexes < ends) / (ends - starts)).float()
        groups.append((indexes.minimum(ends - 1).to(device), weights[:, None].to(device)))
    return groups
