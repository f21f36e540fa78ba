"""The rules that convert scores to actions."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, get_args

from promptweir.core.allowlist import Allowlist
from promptweir.core.messages import ROLES, Part, Role
from promptweir.core.verdict import DEFAULT_POLICY_NAME, Action, Threat

if TYPE_CHECKING:
    from promptweir.core.settings import Settings

DEFAULT_BLOCK_THRESHOLD = 0.5
"""Models are calibrated so that this score is the block threshold of every role and threat."""
DEFAULT_REVIEW_THRESHOLD = 0.25

ReplyCheck = Literal["harmful", "links", "leaks"]
REPLY_CHECKS: tuple[ReplyCheck, ...] = get_args(ReplyCheck)

ToolRole = Literal["tool", "user", "trusted"]
"""The role under which a tool's results are checked. "trusted" results are not checked."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ActionThresholds:
    review_at: float = DEFAULT_REVIEW_THRESHOLD
    block_at: float = DEFAULT_BLOCK_THRESHOLD

    @property
    def min_flagged_score(self) -> float:
        """The lowest score whose action is not "allow"."""
        return min(self.review_at, self.block_at)

    def decide_action(self, score: float) -> Action:
        if not score < self.block_at:  # NaN fails every comparison, so it blocks
            return Action.BLOCK
        return Action.ALLOW if score < self.review_at else Action.REVIEW


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The thresholds, trusted roles and actions of one application. Do not mutate `thresholds` after construction."""

    name: str = DEFAULT_POLICY_NAME
    thresholds: Mapping[Role, Mapping[Threat, ActionThresholds]]
    """Has an entry for every role. A threat that is absent from a role's entry is disabled for that role."""
    trusted_roles: Collection[Role]
    unchecked_action: Action
    """The minimum action for an input with a part that cannot be checked."""
    on_tool_block: Literal["redact", "reject"] = "redact"
    """Whether a request continues without the blocked text of a tool result, a document or a tool definition."""
    tool_roles: Mapping[str, ToolRole] = field(default_factory=dict)
    """By tool name. The results of any other tool have the role "tool"."""
    allowlist: Allowlist = field(default_factory=Allowlist, compare=False)
    reply_checks: Collection[ReplyCheck] = REPLY_CHECKS
    reply_thresholds: ActionThresholds = field(default_factory=ActionThresholds)
    """The thresholds of the "harmful" reply check."""
    allowed_link_hosts: Collection[str] = ()

    @classmethod
    def from_settings(cls, settings: Settings, name: str = DEFAULT_POLICY_NAME) -> Policy:
        settings = settings.resolve_policy(name)
        return cls(
            name=name,
            on_tool_block=settings.on_tool_block,
            tool_roles=settings.tool_roles,
            allowlist=Allowlist((entry.text, entry.role, entry.expires) for entry in settings.allowlist),
            thresholds={role: settings.get_thresholds(role) for role in ROLES},
            trusted_roles=settings.trusted_roles,
            unchecked_action=settings.unchecked,
            reply_checks=settings.reply_checks,
            reply_thresholds=settings.get_reply_thresholds(),
            allowed_link_hosts=settings.allowed_link_hosts,
        )

    @cached_property
    def min_flagged_score(self) -> float:
        """Every score under this value is allowed, for every role and threat."""
        entries = (entry for by_threat in self.thresholds.values() for entry in by_threat.values())
        return min((entry.min_flagged_score for entry in entries), default=1.0)

    @cached_property
    def reply_policy(self) -> Policy:
        """The policy under which a reply is scored: it enables only "harmful", for the role "assistant"."""
        return replace(self, thresholds={**self.thresholds, "assistant": {"harmful": self.reply_thresholds}})

    @cached_property
    def cache_keys(self) -> dict[Role, str]:
        """For each role, a key that is equal in policies under which the detectors compute the same scores."""
        return {role: f"{role} {dict(by_threat)}" for role, by_threat in self.thresholds.items()}

    def select_checked_parts(self, parts: Iterable[Part]) -> Iterator[Part]:
        """Omit the parts that have a trusted role or are in the allowlist."""
        return (
            part
            for part in parts
            if part.role not in self.trusted_roles and not self.allowlist.contains_text(part.text, part.role)
        )

    def decide_action(self, role: Role, scores: Mapping[Threat, float]) -> Action:
        """Return the most severe action among the threats in `scores`."""
        actions = (self.thresholds[role][threat].decide_action(score) for threat, score in scores.items())
        return max(actions, key=lambda action: action.severity, default=Action.ALLOW)
