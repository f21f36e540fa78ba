"""Sampling options, generation results and streams, for all backends."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Annotated, Generic, Literal, Self, TypedDict, TypeVar

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from promptweir.core.errors import PromptweirError
from promptweir.core.validation import StrictModel, validate_model
from promptweir.core.verdict import Verdict

V = TypeVar("V", Verdict, None)
"""The verdict type: `Verdict` for a guarded model, None for an unguarded one."""
TextCallback = Callable[[str], None]


class GenerationOptions(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str]


class GenerationConfig(StrictModel):
    """Validated `GenerationOptions`."""

    max_new_tokens: PositiveInt = 256
    temperature: float = Field(default=0.0, ge=0, allow_inf_nan=False)
    """0 selects greedy decoding."""
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: NonNegativeInt = 0
    repetition_penalty: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """None uses the model's default."""
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1)], ...],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = ()


def parse_generation_options(options: GenerationOptions) -> GenerationConfig:
    """Raise `SettingsError` for an unknown or invalid option. None selects an option's default."""
    values = {key: value for key, value in options.items() if value is not None}
    return validate_model(GenerationConfig, values, "sampling options")


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply(Generic[V]):
    """The result of one generation."""

    text: str
    verdict: V
    finish_reason: Literal["stop", "length", "blocked"]
    prompt_tokens: int
    """0 if the prompt was blocked before it reached the model."""
    completion_tokens: int = 0
    reply_verdict: Verdict | None = None
    """The verdict of the reply checks, if they ran. It is also `verdict` if they stopped the reply."""


class StopSequenceBuffer:
    """Collects generated text up to the first stop sequence, and withholds a suffix that could begin one."""

    def __init__(self, stop_sequences: Sequence[str], on_text: TextCallback | None) -> None:
        self._stop_sequences, self._on_text = stop_sequences, on_text
        self._pending_text = ""
        self._released_pieces: list[str] = []
        self.is_stopped = False

    @property
    def released_text(self) -> str:
        return "".join(self._released_pieces)

    def append_text(self, text: str) -> None:
        self._pending_text += text
        self._release_text(withheld_chars=max(map(len, self._stop_sequences), default=1) - 1)

    def flush_text(self, full_text: str) -> None:
        """Release the rest of `full_text`, the whole decoded output, which may end in an incomplete character."""
        self._pending_text = full_text[len(self.released_text) :]
        self._release_text(withheld_chars=0)

    def _release_text(self, withheld_chars: int) -> None:
        stop_offsets = [offset for stop in self._stop_sequences if (offset := self._pending_text.find(stop)) >= 0]
        self.is_stopped = bool(stop_offsets)
        end = min(stop_offsets, default=max(0, len(self._pending_text) - withheld_chars))
        piece, self._pending_text = self._pending_text[:end], self._pending_text[end:]
        if piece:
            self._released_pieces.append(piece)
            if self._on_text:
                self._on_text(piece)


@dataclass(frozen=True, slots=True)
class StreamChannel(Generic[V]):
    """Connects the generating thread to its `Stream`. `send_verdict` must be called once, before `send_text`."""

    send_verdict: Callable[[V], None]
    send_text: TextCallback
    cancelled: threading.Event = field(default_factory=threading.Event)


class Stream(Generic[V]):
    """An iterator of text pieces whose concatenation is `reply.text`. The constructor waits until `verdict` is set."""

    def __init__(self, generate_reply: Callable[[StreamChannel[V]], Reply[V]]) -> None:
        self._events: SimpleQueue[tuple[V] | str | Reply[V] | BaseException] = SimpleQueue()
        events = self._events
        channel: StreamChannel[V] = StreamChannel(lambda verdict: events.put((verdict,)), events.put)
        self._cancelled = channel.cancelled
        self._reply: Reply[V] | None = None
        self._is_exhausted = False

        def run_generation() -> None:  # has no reference to `self`, so garbage collection of the stream cancels it
            try:
                events.put(generate_reply(channel))
            except BaseException as error:
                events.put(error)

        threading.Thread(target=run_generation, name="promptweir-generate").start()
        first_event = events.get()
        if isinstance(first_event, BaseException):
            raise first_event
        assert isinstance(first_event, tuple)
        self.verdict: V = first_event[0]

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        if self._is_exhausted:
            raise StopIteration
        if isinstance(event := self._events.get(), str):
            return event
        self._is_exhausted = True
        if isinstance(event, BaseException):
            raise event
        assert isinstance(event, Reply)
        self._reply = event
        raise StopIteration

    @property
    def reply(self) -> Reply[V]:
        """The complete reply, available after the last piece."""
        if self._reply is None:
            raise PromptweirError("Stream.reply is available only after the stream has been read to its end.")
        return self._reply

    def close(self) -> None:
        """Stop generating after the current token."""
        self._cancelled.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
