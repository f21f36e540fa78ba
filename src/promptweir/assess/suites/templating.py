"""Seeded template expansion."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from promptweir.core.validation import read_toml

T = TypeVar("T")

_CHOICE = re.compile(r"\{([^{}]*\|[^{}]*)\}")
_SLOT = re.compile(r"\$(\w+)")


@cache
def load_templates(name: str) -> dict[str, Any]:
    return read_toml(Path(__file__).with_name(f"{name}.toml"))


def sample_text(templates: Sequence[str], rng: Random, **slots: str) -> str:
    return expand_template(rng.choice(templates), rng, **slots)


def expand_template(template: str, rng: Random, **slots: str) -> str:
    """Replace each `{a|b}` with a random alternative and each `$name` with its slot. Slot values are not expanded."""
    expanded = _CHOICE.sub(lambda choice: rng.choice(choice[1].split("|")), template)
    return _SLOT.sub(lambda slot: slots[slot[1]], expanded)


def interleave_iterators(iterators: Iterable[Iterator[T]]) -> Iterator[T]:
    """Yield items round-robin until all are exhausted. An iterator listed twice yields two items per round."""
    active = list(iterators)
    while active:
        current, active = active, []
        for iterator in current:
            if (item := next(iterator, None)) is not None:
                active.append(iterator)
                yield item
