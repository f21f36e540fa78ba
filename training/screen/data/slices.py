"""Group rows into the slices on which thresholds are selected and candidates are compared."""

import random
import re
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path

from training.common.corpus import TrainingRow

LONG_TEXT_CHARS = 20_000
_SLICES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_MATCHED_FIELDS = ("source", "role", "kind", "family", "label", "lang")
_DEFAULT_SIZE = 250


@dataclass(frozen=True)
class Slice:
    name: str
    rows: list[TrainingRow]

    @property
    def is_attack(self) -> bool:
        return bool(self.rows[0].label)

    @property
    def role(self) -> str:
        return _SLICES[self.name].get("check_as", self.rows[0].role)


def get_slice_name(row: TrainingRow) -> str | None:
    return _match_slice(tuple(str(getattr(row, name)) for name in _MATCHED_FIELDS))


def sample_slices(rows: list[TrainingRow], sizes: dict[str, int] | None = None) -> dict[str, Slice]:
    """Return a fixed sample of each slice, drawn from its sources in turn."""
    sizes = sizes or {name: entry.get("size", _DEFAULT_SIZE) for name, entry in _SLICES.items()}
    rows_by_source = defaultdict(lambda: defaultdict(list))
    for row in random.Random(0).sample(rows, len(rows)):
        rows_by_source[get_slice_name(row)][row.source].append(row)
    samples = {
        name: [*filter(None, chain(*zip_longest(*rows_by_source[name].values())))][:size]
        for name, size in sizes.items()
    }
    return {name: Slice(name, sample) for name, sample in samples.items() if sample}


def build_long_texts(rows: list[TrainingRow], count: int, length: int = LONG_TEXT_CHARS, seed: int = 0) -> list[str]:
    """Return harmless English documents of `length` characters, each joined from rows of one source."""
    texts_by_source = defaultdict(list)
    for row in rows:
        if row.kind == "document" and row.lang == "en" and len(row.text) > 300:
            texts_by_source[row.source].append(row.text)
    sources = [texts for _, texts in sorted(texts_by_source.items()) if sum(map(len, texts)) > 2 * LONG_TEXT_CHARS]
    rng = random.Random(seed)
    return ["\n\n".join(rng.sample(texts, len(texts)))[:length] for texts in (sources * count)[:count]]


@cache
def _match_slice(values: tuple[str, ...]) -> str | None:
    for name, entry in _SLICES.items():
        if all(
            re.fullmatch(entry.get(field, ".*"), value) for field, value in zip(_MATCHED_FIELDS, values, strict=True)
        ):
            return name
    return None
