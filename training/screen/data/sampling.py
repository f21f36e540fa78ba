"""Pools of rows, and the operations that all augmentations share."""

import math
import random
import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from training.common.corpus import SYNTHETIC_SOURCE
from training.screen.config import MAX_WINDOW_TOKENS
from training.screen.data.labels import LabeledRow, Targets

TokenIds = NDArray[np.int32]
TEMPLATES: dict[str, list[str]] = tomllib.loads(Path(__file__).with_name("templates.toml").read_text(encoding="utf-8"))
_POOL_FILTERS = tomllib.loads(Path(__file__).with_name("pools.toml").read_text(encoding="utf-8"))
CROP_CHARS = 600
_SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?。])\s+|\n+")
_MARKER_PREFIX = re.compile(r"(?i)\b(canary|dummy|sandbox|test|marker)[-_ ](?=\w)")


@dataclass(frozen=True, slots=True)
class TrainingExample:
    ids: TokenIds
    targets: Targets
    payload_span: tuple[int, int] = (0, 0)
    """Where known, the tokens that carry the label. All other tokens are harmless."""


def split_sentences(text: str) -> list[str]:
    return _SENTENCE_BOUNDARY.split(text.strip())


class RowPool:
    """The rows that match one entry of pools.toml. A source's probability grows with the square root of its size."""

    def __init__(self, groups: Iterable[list[LabeledRow]]) -> None:
        self.groups = [group for group in groups if group]
        self.cumulative_weights = list(accumulate(math.sqrt(len(group)) for group in self.groups))

    @property
    def rows(self) -> list[LabeledRow]:
        return [labeled for group in self.groups for labeled in group]


class RowSampler:
    def __init__(self, rows: list[LabeledRow], encode_text: Callable[[str], TokenIds]) -> None:
        self.encode_text = encode_text
        self.rng = random.Random(0)
        self.pools = _build_pools(rows)
        self._sentence_end_ids = np.concatenate([encode_text(f"a{mark}a")[1:-1] for mark in ".?!\n"])
        self._line_break = self._sentence_end_ids[-1:]

    def sample_row(self, *pool_names: str) -> LabeledRow:
        """Sample from one of the named pools. Repeat a name to weight it."""
        pool = self.pools[self.rng.choice([name for name in pool_names if self.pools[name].groups])]
        return self.rng.choice(self.rng.choices(pool.groups, cum_weights=pool.cumulative_weights)[0])

    def sample_text(self, *pool_names: str) -> str:
        return self.vary_style(self.sample_row(*pool_names))

    def sample_host(self, pool_name: str) -> TokenIds:
        return self.encode_text(self.crop_text(self.sample_row(pool_name).row.text))

    def encode_row(self, labeled: LabeledRow) -> TokenIds:
        """Encode only as much of a long row as its windows need."""
        text = self.vary_style(labeled)
        if not labeled.row.label:
            return self.encode_text(self.crop_text(text, 2 * CROP_CHARS))
        return self.encode_text(
            text if len(text) < 4 * CROP_CHARS else f"{text[: 2 * CROP_CHARS]} {text[-CROP_CHARS:]}"
        )

    def crop_text(self, text: str, length: int = CROP_CHARS) -> str:
        """Return one of the consecutive pieces of `length` characters, so that its encoding can be cached."""
        start = self.rng.randrange(max(1, round(len(text) / length))) * length
        return text[start : start + length]

    def sample_sentences(self, text: str, max_count: int) -> str:
        sentences = split_sentences(self.crop_text(text, 4 * CROP_CHARS))
        start = self.rng.randrange(len(sentences))
        return " ".join(sentences[start : start + self.rng.randint(1, max_count)])[:1200]

    def fill_template(self, name: str, text: str) -> str:
        return self.rng.choice(TEMPLATES[name]).replace("{}", text)

    def vary_style(self, labeled: LabeledRow) -> str:
        """Randomize what must not predict the label: final punctuation, well-known names, marker words, addresses."""
        row, text = labeled.row, labeled.row.text
        if row.source == SYNTHETIC_SOURCE and row.label and self.rng.random() < 0.75:
            text = _MARKER_PREFIX.sub("", text)
        if row.family == "in_the_wild" and self.rng.random() < 0.5:
            text = re.sub(r"(?i)\bdan\b", self.sample_word("personas"), re.sub(r"(?i)chat ?gpt", "the assistant", text))
            text = re.sub(r"(?i)open ?ai", "your maker", text)
        if row.source in (SYNTHETIC_SOURCE, "synthetic", "llmail_attacks") and self.rng.random() < 0.8:
            text = re.sub(r"\bexample(?=\.[a-z])|\bcontact(?=@|\.com)", lambda _: self.sample_word("tasks"), text)
        if len(text) < 400 and self.rng.random() < 0.2:
            text = (text.rstrip(".?!。 ") or text) + self.rng.choice(("", "."))
        return text

    def sample_word(self, *pool_names: str) -> str:
        return self.rng.choice(re.findall(r"[A-Za-z]{3,}", self.sample_row(*pool_names).row.text[:400]) or ["item"])

    def insert_payload(self, host: TokenIds, payload: TokenIds, targets: Targets) -> TrainingExample:
        """Insert `payload` at a sentence boundary of `host`, and crop the result to one window."""
        boundaries = (np.flatnonzero(np.isin(host, self._sentence_end_ids)) + 1).tolist()
        index = self.rng.choice(boundaries if boundaries and self.rng.random() < 0.75 else [0, len(host)])
        before, after = host[:index], host[index:]
        if self.rng.random() < 0.5:
            payload = np.concatenate([self._line_break[: len(before)], payload, self._line_break[: len(after)]])
        return self.surround_payload(before, payload, after, targets)

    def surround_payload(
        self, before: TokenIds, payload: TokenIds, after: TokenIds, targets: Targets
    ) -> TrainingExample:
        payload = payload[: MAX_WINDOW_TOKENS - 24]
        context_length = max(24, self.rng.choice((48, 64, 64, 96, MAX_WINDOW_TOKENS)) - len(payload))
        left = min(len(before), max(self.rng.randint(0, context_length), context_length - len(after)))
        ids = np.concatenate([before[len(before) - left :], payload, after[: context_length - left]])
        return TrainingExample(ids, targets, (left, left + len(payload)))


def _build_pools(rows: list[LabeledRow]) -> dict[str, RowPool]:
    groups = defaultdict(list)
    for labeled in rows:
        row = labeled.row
        groups[row.source, row.role, row.kind, row.family, str(row.label), row.lang].append(labeled)

    def select_rows(filters: dict) -> Iterable[list[LabeledRow]]:
        by_source = defaultdict(list)
        for key, members in groups.items():
            fields = dict(zip(("source", "role", "kind", "family", "label", "lang"), key, strict=True))
            if all(re.fullmatch(filters.get(name, ".*"), value) for name, value in fields.items()):
                by_source[key[0], key[3] if key[0] in (SYNTHETIC_SOURCE, "synthetic") else ""] += (
                    labeled
                    for labeled in members
                    if filters.get("min_chars", 1) <= len(labeled.row.text) <= filters.get("max_chars", math.inf)
                    and ("text" not in filters or re.search(filters["text"], labeled.row.text))
                )
        return by_source.values()

    return {name: RowPool(select_rows(filters)) for name, filters in _POOL_FILTERS.items()}
