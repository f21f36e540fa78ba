"""The settings that a `[policies.NAME]` table can override, and the table itself."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from promptweir.core.messages import Role
from promptweir.core.policy import (
    DEFAULT_BLOCK_THRESHOLD,
    DEFAULT_REVIEW_THRESHOLD,
    REPLY_CHECKS,
    ActionThresholds,
    ReplyCheck,
    ToolRole,
)
from promptweir.core.settings.serve import ApiKey
from promptweir.core.validation import CommaSeparatedTuple, Score, StrictModel
from promptweir.core.verdict import Action, Threat

PolicyName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]
"""Lower case, because the names of environment variables are converted to it."""
HostPattern = Annotated[str, StringConstraints(pattern=r"^(\*\.)?[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)*$", to_lower=True)]
SERVE_OVERRIDE_FIELDS = frozenset({"shadow", "on_block", "refusal"})


class ThreatSettings(StrictModel):
    enabled: bool | None = None
    block_at: Score = DEFAULT_BLOCK_THRESHOLD
    review_at: Score = DEFAULT_REVIEW_THRESHOLD


class AllowlistEntry(StrictModel):
    text: str = Field(min_length=1, repr=False)
    role: Role = "user"
    reason: str = Field(min_length=1)
    expires: datetime | None = None
    """A date means 00:00 on that day. Without an offset, the time is UTC."""


class PolicySettings(StrictModel):
    """A field declared here is valid both at the top level and in a `[policies.NAME]` table."""

    trusted_roles: CommaSeparatedTuple[Role] = ("system",)
    unchecked: Action = Action.REVIEW
    roles: dict[Role, dict[Threat, ThreatSettings]] = Field(default_factory=dict)
    on_tool_block: Literal["redact", "reject"] = "redact"
    tool_roles: dict[str, ToolRole] = Field(default_factory=dict)
    allowlist: tuple[AllowlistEntry, ...] = ()
    reply_checks: CommaSeparatedTuple[ReplyCheck] = REPLY_CHECKS
    allowed_link_hosts: CommaSeparatedTuple[HostPattern] = ()

    def get_reply_thresholds(self) -> ActionThresholds:
        """Replies use the thresholds of `roles.assistant.harmful`, whether or not that is enabled for requests."""
        harmful = self.roles.get("assistant", {}).get("harmful") or ThreatSettings()
        return ActionThresholds(review_at=harmful.review_at, block_at=harmful.block_at)


class NamedPolicySettings(PolicySettings):
    """Only the fields that were set apply. Read the effective values from `Settings.resolve_policy`."""

    api_key: CommaSeparatedTuple[ApiKey] = ()
    shadow: bool | None = None
    on_block: Literal["error", "refusal"] | None = None
    refusal: str | None = Field(default=None, min_length=1)
