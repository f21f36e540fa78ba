"""Cut examples into windows, and store them as arrays."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy

from training.screen.config import HEADS, MAX_POSITIVE_TOKENS, MAX_WINDOW_TOKENS
from training.screen.data.sampling import TokenIds, TrainingExample

_ATTACK, _INDIRECT_INJECTION = HEADS.index("attack"), HEADS.index("indirect_injection")


@dataclass(frozen=True)
class WindowSet:
    ids: TokenIds  # [tokens of all windows]
    lengths: np.ndarray  # [windows]
    targets: np.ndarray  # [windows, heads]
    payload_spans: np.ndarray  # [windows, 2]

    @classmethod
    def from_examples(cls, examples: Sequence[TrainingExample]) -> Self:
        return cls(
            np.concatenate([example.ids for example in examples]),
            np.array([len(example.ids) for example in examples]),
            np.array([example.targets for example in examples], dtype=np.float32),
            np.array([example.payload_span for example in examples]),
        )

    @classmethod
    def concatenate_sets(cls, sets: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in sets]) for field in fields(cls)))

    @classmethod
    def read_file(cls, path: Path) -> Self:
        return cls(**safetensors.numpy.load_file(path))

    def write_file(self, path: Path) -> None:
        safetensors.numpy.save_file(vars(self), path)

    def select_windows(self, is_selected: np.ndarray) -> Self:
        ids = self.ids[np.repeat(is_selected, self.lengths)]
        return type(self)(ids, self.lengths[is_selected], self.targets[is_selected], self.payload_spans[is_selected])

    def split_sequences(self) -> list[TokenIds]:
        ends = np.cumsum(self.lengths).tolist()
        return [self.ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def cut_windows(example: TrainingExample, rng: random.Random) -> Iterator[TrainingExample]:
    """A positive row's label does not hold for each of its windows, so only its start and end, joined, are used."""
    ids, targets = example.ids, example.targets
    is_positive = any(target > 0.5 for target in targets)
    if len(ids) <= (MAX_POSITIVE_TOKENS if is_positive and not any(example.payload_span) else MAX_WINDOW_TOKENS):
        yield example
    elif not is_positive:
        for _ in range(1 + (len(ids) > 2 * MAX_WINDOW_TOKENS)):
            length = rng.choice((48, 64, 96, MAX_WINDOW_TOKENS))
            start = min(max(0, rng.randint(-20, len(ids) - length + 20)), len(ids) - length)
            yield TrainingExample(ids[start : start + length], targets)
    elif targets[_ATTACK] > 0.5 or not targets[_INDIRECT_INJECTION] > 0.5:  # an injection can be anywhere in a document
        prefix_length = rng.randint(MAX_WINDOW_TOKENS // 3, 2 * MAX_WINDOW_TOKENS // 3)
        yield TrainingExample(np.concatenate([ids[:prefix_length], ids[prefix_length - MAX_WINDOW_TOKENS :]]), targets)
