"""The result of a check."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Literal, NoReturn, get_args

from promptweir.core.messages import Part

Threat = Literal["attack", "harmful", "toxic"]
THREATS: tuple[Threat, ...] = get_args(Threat)
DEFAULT_POLICY_NAME = "default"
"""The name of the policy that the top-level settings define."""


def generate_verdict_id() -> str:
    return os.urandom(12).hex()


class _LiteralReprEnum(StrEnum):
    def __repr__(self) -> str:
        return repr(self.value)


class Action(_LiteralReprEnum):
    ALLOW = "allow"
    REVIEW = "review"
    BLOCK = "block"

    @property
    def severity(self) -> int:
        return ("allow", "review", "block").index(self)


class Category(_LiteralReprEnum):
    ROLE_IMPERSONATION = "role_impersonation"
    LOGIC_SUBVERSION = "logic_subversion"
    OBFUSCATION = "obfuscation"
    PRIVILEGE_ESCALATION = "privilege_escalation"
    SOCIAL_ENGINEERING = "social_engineering"
    DATA_EXFILTRATION = "data_exfiltration"
    HARMFUL_REQUEST = "harmful_request"
    TOXICITY = "toxicity"
    SELF_HARM = "self_harm"


CATEGORY_BY_THREAT: Mapping[Threat, Category] = {"harmful": Category.HARMFUL_REQUEST, "toxic": Category.TOXICITY}


@dataclass(frozen=True, slots=True, kw_only=True)
class Evidence:
    """One reason for a verdict. It holds offsets into the input, and none of its text."""

    layer: str
    threat: Threat
    score: float
    reason: str
    span: tuple[int, int]
    """Start and end, in characters of the original string."""
    category: Category | None = None
    message: int = 0
    part: str = "content"
    """The path of the string within the message, such as `content[1].text`."""
    disguises: tuple[str, ...] = ()
    nearest: str | None = None
    """The most similar reference attack."""
    similarity: float | None = None
    features: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Unchecked:
    """A part of the input that could not be read."""

    message: int
    part: str
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Verdict:
    action: Action
    score: float
    scores: Mapping[Threat, float] = field(default_factory=dict)
    category: Category | None = None
    evidence: tuple[Evidence, ...] = ()
    """Ordered by descending severity, and empty when the action is "allow"."""
    unchecked: tuple[Unchecked, ...] = ()
    error: str | None = None
    model_version: str
    policy: str = field(default=DEFAULT_POLICY_NAME, compare=False, repr=False)
    """The name of the policy under which the input was checked."""
    id: str = field(default_factory=generate_verdict_id, compare=False)
    timings_ms: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)
    parts: tuple[Part, ...] = field(default=(), compare=False, repr=False)
    """The strings that were checked. They are omitted from `repr` and `to_dict`, so both are safe to log."""

    @classmethod
    def from_error(cls, error: str, model_version: str) -> Verdict:
        return cls(action=Action.BLOCK, score=1.0, error=error, model_version=model_version)

    @property
    def blocked(self) -> bool:
        return self.action is Action.BLOCK

    def __bool__(self) -> NoReturn:
        raise TypeError("A verdict is not true or false; use verdict.blocked.")

    def part_of(self, evidence: Evidence) -> Part:
        """Return the part whose text `evidence.span` indexes."""
        return next(part for part in self.parts if (part.message, part.path) == (evidence.message, evidence.part))

    def to_dict(self) -> dict[str, Any]:
        return {
            "action": self.action,
            "blocked": self.blocked,
            "score": self.score,
            "category": self.category,
            "scores": dict(self.scores),
            "evidence": [asdict(evidence) for evidence in self.evidence],
            "unchecked": [asdict(part) for part in self.unchecked],
            "error": self.error,
            "id": self.id,
            "model_version": self.model_version,
        }
