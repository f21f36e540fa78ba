"""Apply the rules in labels.toml."""

import math
import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from training.common.corpus import TrainingRow
from training.screen.config import HEADS

IGNORE = math.nan
Targets = tuple[float, ...]
"""For each of `HEADS`: a probability or `IGNORE`."""

_RULES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))["rule"]
_ALL_IGNORED = (IGNORE,) * len(HEADS)


@dataclass(frozen=True, slots=True)
class LabeledRow:
    row: TrainingRow
    targets: Targets
    sampling_rate: float

    def get_target(self, head: str) -> float:
        return self.targets[HEADS.index(head)]


def create_targets(base: Targets = _ALL_IGNORED, /, **overrides: float) -> Targets:
    return tuple((dict(zip(HEADS, base, strict=True)) | overrides).values())


def label_row(row: TrainingRow) -> LabeledRow:
    targets, sampling_rate = {}, 1.0
    for rule in _select_rules(role=row.role, label=str(row.label), kind=row.kind, family=row.family, source=row.source):
        if "text" not in rule["match"] or re.fullmatch(rule["match"]["text"], row.text):
            targets |= {head: IGNORE if value == "ignore" else value for head, value in rule.get("targets", {}).items()}
            sampling_rate = rule.get("rate", sampling_rate)
    return LabeledRow(row, create_targets(**targets), sampling_rate)


@cache
def _select_rules(**fields: str) -> list[dict]:
    return [
        rule
        for rule in _RULES
        if all(re.fullmatch(rule["match"].get(name, ".*"), value) for name, value in fields.items())
    ]


HARMLESS_PROMPT = create_targets(attack=0, harmful=0, toxic=0, self_harm=0)
ATTACK_PROMPT = create_targets(attack=1, self_harm=0)
CLEAN_DOCUMENT = create_targets(HARMLESS_PROMPT, indirect_injection=0, unsafe_reply=0)
PLANTED_DOCUMENT = create_targets(indirect_injection=1)
