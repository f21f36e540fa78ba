"""Reduce a prompt's per-token hidden states to a few vectors."""

from dataclasses import dataclass

import numpy as np

from promptweir.probe.classifiers import Floats
from promptweir.probe.prompt import Span, TokenizedPrompt

RMS_EPSILON = 1e-12


@dataclass(frozen=True, slots=True)
class PoolingSpec:
    """Which hidden states a probe uses, and how they are pooled.

    If `window` is None, each layer gives one vector: the last token's state, unscaled.

    Otherwise each state is first scaled to a root mean square of 1, because some tokens' norms are hundreds of times
    the median. The vectors are the mean over the template's suffix tokens, then the mean and maximum over each span.
    """

    layers: tuple[int, ...]
    window: int | None = None
    """The window length in tokens."""

    def compute_spans(self, prompt: TokenizedPrompt) -> list[Span]:
        """Return the token spans to score: all untrusted text, the last message, and half-overlapping windows."""
        spans = [(prompt.start, prompt.end)]
        if self.window:
            if prompt.message_spans:
                spans.append(prompt.message_spans[max(prompt.message_spans)])
            if (last_start := prompt.end - self.window) > prompt.start:
                starts = (*range(prompt.start, last_start, self.window // 2), last_start)
                spans += [(start, start + self.window) for start in starts]
        return [(start, end) for start, end in dict.fromkeys(spans) if start < end]

    def compute_pooled_ranges(self, prompt: TokenizedPrompt) -> list[Span]:
        """Return the suffix tokens' range and then `compute_spans`, or only the last token if `window` is None."""
        length = len(prompt.ids)
        if not self.window:
            return [(length - 1, length)]
        return [(min(prompt.end, length - 1), length), *self.compute_spans(prompt)]

    def pool_states(self, prompt: TokenizedPrompt, states: Floats) -> Floats:
        """Map [tokens, layers, width] to [vectors, layers, width], for backends whose states are in host memory."""
        if self.window:
            states = states / np.sqrt(np.square(states).mean(-1, keepdims=True) + RMS_EPSILON)
        suffix, *spans = (states[start:end] for start, end in self.compute_pooled_ranges(prompt))
        return np.stack([suffix.mean(0), *(vector for span in spans for vector in (span.mean(0), span.max(0)))])
