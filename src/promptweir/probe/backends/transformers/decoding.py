"""Incremental detokenization and stopping criteria for transformers' `generate`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from transformers import StoppingCriteria

from promptweir.probe.generation import StopSequenceBuffer


class IncrementalDecoder:
    """Decodes the generated tokens of one batch row into `buffer`."""

    def __init__(self, tokenizer: Any, eos_token_ids: Collection[int], buffer: StopSequenceBuffer) -> None:
        self._tokenizer, self._eos_token_ids, self._buffer = tokenizer, eos_token_ids, buffer
        self._decode_stream = DecodeStream(skip_special_tokens=True)
        self._has_eos_token = False
        self.ids: list[int] = []

    @property
    def is_stopped(self) -> bool:
        return self._has_eos_token or self._buffer.is_stopped

    def add_token(self, token_id: int) -> None:
        if self.is_stopped:
            return
        self.ids.append(token_id)
        if token_id in self._eos_token_ids:
            self.finish_text()
            self._has_eos_token = True
        else:
            self._buffer.append_text(self._decode_stream.step(self._tokenizer, token_id) or "")

    def finish_text(self) -> str:
        """Flush the buffer and return the whole text."""
        if not self.is_stopped:
            text_ids = [token_id for token_id in self.ids if token_id not in self._eos_token_ids]
            self._buffer.flush_text(self._tokenizer.decode(text_ids))
        return self._buffer.released_text


class TokenStreamCriteria(StoppingCriteria):
    """Passes each new token to its row's decoder. `should_continue` is called first, and may raise."""

    def __init__(self, decoders: Sequence[IncrementalDecoder], should_continue: Callable[[], bool]) -> None:
        self._decoders, self._should_continue = decoders, should_continue

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> Any:
        is_cancelled = not self._should_continue()
        for decoder, token_id in zip(self._decoders, input_ids[:, -1].tolist(), strict=True):
            decoder.add_token(token_id)
        return torch.tensor([decoder.is_stopped or is_cancelled for decoder in self._decoders], device=input_ids.device)
