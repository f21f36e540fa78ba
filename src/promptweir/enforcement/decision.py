"""Convert a verdict into the action that the service takes. No other module reads `serve.shadow`."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from promptweir.core.messages import Part
from promptweir.core.settings.serve import ServeSettings
from promptweir.core.verdict import Action, Verdict
from promptweir.enforcement.redaction import Redaction


class EnforcementAction(StrEnum):
    """The values are stored in the decision log's `enforced` field and in metric labels."""

    FORWARD = "passed"
    REDACT = "trimmed"
    REJECT = "blocked"


def is_shadow_mode(settings: ServeSettings) -> bool:
    """Return whether every decision is `FORWARD`. To act on a verdict, create a `Decision` instead."""
    return settings.shadow


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    action: EnforcementAction
    verdict: Verdict
    removed_parts: tuple[Part, ...]
    """The parts that were removed before `verdict` was computed. In shadow mode they are logged, and forwarded."""
    redactions: tuple[Redaction, ...] = ()
    """The tool results, documents and tool definitions among `removed_parts`."""
    is_shadow: bool

    @classmethod
    def from_verdict(
        cls,
        verdict: Verdict,
        settings: ServeSettings,
        removed_parts: Iterable[Part] = (),
        redactions: tuple[Redaction, ...] = (),
    ) -> Self:
        """The verdict of a failed check is a block, so it is rejected except in shadow mode."""
        removed_parts, is_shadow = tuple(removed_parts), is_shadow_mode(settings)
        if is_shadow:
            action = EnforcementAction.FORWARD
        elif verdict.blocked:
            action = EnforcementAction.REJECT
        else:
            action = EnforcementAction.REDACT if removed_parts else EnforcementAction.FORWARD
        return cls(
            action=action, verdict=verdict, removed_parts=removed_parts, redactions=redactions, is_shadow=is_shadow
        )

    @property
    def is_rejected(self) -> bool:
        return self.action is EnforcementAction.REJECT

    @property
    def is_redacted(self) -> bool:
        return self.action is EnforcementAction.REDACT

    def to_dict(self) -> dict[str, Any]:
        """Return the verdict for a caller that enforces it. Shadow mode reports "block" as "review"."""
        fields = self.verdict.to_dict()
        if self.is_shadow:
            action = Action.REVIEW if self.verdict.blocked else self.verdict.action
            fields |= {"action": action, "blocked": False, "would_block": self.verdict.blocked}
        return fields
