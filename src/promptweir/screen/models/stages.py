"""ONNX inference for the n-gram model and the encoder."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from promptweir.core.errors import CheckError
from promptweir.screen.models.manifest import EncoderStageEntry
from promptweir.screen.models.onnx_session import SessionPool, open_session
from promptweir.screen.models.tokenization import TokenIds
from promptweir.screen.models.windows import WindowLayout

Floats = NDArray[np.float32]

_SPANS_PER_CALL = 256
_MAX_FLAG_LOGIT = 1.5  # lower layers underestimate high logits, so a raised threshold must not cause more exits


class NgramStage:
    def __init__(self, onnx_model: bytes, window_layout: WindowLayout) -> None:
        self._session = open_session(onnx_model, 1)
        self._window_layout = window_layout

    def score_spans(self, ids: TokenIds) -> Floats:
        """Return logits of shape [spans, heads]."""
        stride = self._window_layout.stride
        chunk_tokens = _SPANS_PER_CALL * stride
        chunks = [
            self._session.run(["logits"], {"ids": ids[start : start + chunk_tokens + stride]})[0][:_SPANS_PER_CALL]
            for start in range(0, len(ids), chunk_tokens)
        ]
        logits = np.concatenate(chunks) if len(chunks) > 1 else chunks[0]
        return _validate_logits(logits[: self._window_layout.count_spans(len(ids))])


@dataclass(frozen=True, slots=True)
class EncoderOutput:
    logits: Floats  # [heads]
    token_logits: Floats  # [tokens, heads]
    embedding: Floats  # [width], with unit norm


@dataclass(frozen=True, slots=True)
class ExitThresholds:
    """The logits, shape [heads], that change a window's action. They are infinite for a head that is not used."""

    flag: Floats
    block: Floats


class WindowEncoder(Protocol):
    def encode_window(self, ids: TokenIds, exit_thresholds: ExitThresholds | None, thread_count: int) -> EncoderOutput:
        """Return a lower layer's estimate if it is far enough from `exit_thresholds`, and otherwise the last layer's.

        Windows are not batched: with dynamic int8 quantization, each score would depend on the rest of the batch.
        """


class StagedEncoder:
    """An embedding table, then one graph for each group of layers. The first graph also returns the embedding."""

    def __init__(
        self, entries: Sequence[EncoderStageEntry], read_file: Callable[[str], bytes], thread_count: int
    ) -> None:
        table = safetensors.numpy.load(read_file("embeddings.safetensors"))
        self._codes, self._scales, self._frame_ids = table["codes"], table["scales"][:, None], table["frame_ids"]
        self._entries = entries
        self._pools = [SessionPool(read_file(entry.file), thread_count) for entry in entries]

    def encode_window(self, ids: TokenIds, exit_thresholds: ExitThresholds | None, thread_count: int) -> EncoderOutput:
        for entry, output in zip(self._entries, self.iterate_outputs(ids, thread_count), strict=True):
            if exit_thresholds and _can_exit_early(entry, output.logits, exit_thresholds):
                break
        return output

    def iterate_outputs(self, ids: TokenIds, thread_count: int) -> Iterator[EncoderOutput]:
        """Lazily run the stages in order."""
        framed_ids = np.concatenate([self._frame_ids[:1], ids, self._frame_ids[1:]])
        states, embeddings = self._codes[framed_ids] * self._scales[framed_ids], []
        for pool in self._pools:
            states, logits, token_logits, *embedding = pool.get_session(thread_count).run(None, {"states": states})
            embeddings += embedding
            yield EncoderOutput(_validate_logits(logits), token_logits, embeddings[0])


class SingleGraphEncoder:
    """The encoder of formats 1 and 2. In format 2, the graph contains one exit."""

    def __init__(self, onnx_model: bytes, head_count: int, exit_margin: float | None, thread_count: int) -> None:
        self._sessions = SessionPool(onnx_model, thread_count)
        self._disabled_exit_logits = np.full(head_count, -np.inf, dtype=np.float32)
        self._exit_margin = exit_margin

    def encode_window(self, ids: TokenIds, exit_thresholds: ExitThresholds | None, thread_count: int) -> EncoderOutput:
        inputs: dict[str, TokenIds | Floats] = {"ids": ids}
        if self._exit_margin is not None:
            flag_logits = exit_thresholds.flag if exit_thresholds else self._disabled_exit_logits
            inputs["floors"] = flag_logits - self._exit_margin
        logits, token_logits, embedding = self._sessions.get_session(thread_count).run(None, inputs)
        return EncoderOutput(_validate_logits(logits), token_logits, embedding)


def _can_exit_early(entry: EncoderStageEntry, logits: Floats, thresholds: ExitThresholds) -> bool:
    flag_logits = np.where(np.isinf(thresholds.flag), np.inf, np.minimum(thresholds.flag, _MAX_FLAG_LOGIT))
    if entry.allow_margin is not None and (logits - flag_logits).max() < -entry.allow_margin:
        return True
    return entry.block_margin is not None and bool((logits - thresholds.block).max() > entry.block_margin)


def _validate_logits(logits: Floats) -> Floats:
    if not math.isfinite(sum(logits.ravel().tolist())):  # faster than numpy for a few values
        raise CheckError("The model returned a logit that is not a finite number.")
    return logits
