"""Computes the replacement of each blocked tool result and document, for the proxy and the agent integrations."""

from dataclasses import dataclass
from typing import Literal

from promptweir.core.errors import CheckError
from promptweir.core.messages import Part
from promptweir.core.verdict import Verdict
from promptweir.enforcement.attribution import BlockedParts
from promptweir.screen.guard import Guard
from promptweir.screen.segments import WITHHELD


@dataclass(frozen=True, slots=True, kw_only=True)
class Redaction:
    """A tool result or document that was redacted, or a tool definition that was dropped."""

    action: Literal["redacted", "dropped"]
    part: Part
    verdict: Verdict
    """The verdict that blocked `part`."""
    is_new: bool
    """False if the model has replied since `part` was added, so that an earlier request has already reported it."""


def redact_blocked_parts(guard: Guard, blocked_parts: BlockedParts) -> dict[Part, str]:
    """Return the new text of each tool result and document in `blocked_parts`, unless the policy rejects them."""
    if guard.default_policy.on_tool_block == "reject":
        return {}
    guard = guard.copy_without_listener()
    return {part: _redact_part(guard, part, part.text) for part in blocked_parts if part.is_tool_result and part.text}


def _redact_part(guard: Guard, part: Part, text: str) -> str:
    try:
        redacted_text = guard.redact_text(text, role=part.role).text
        if redacted_text == text:  # the part is blocked only when it is joined with its neighbors
            return WITHHELD
        if part.kind != "attachment":
            return redacted_text
        # The file is replaced by a text block, which a user turn checks as "user".
        document = f"<document>\n{redacted_text}\n</document>"
        return WITHHELD if guard.check(document).blocked else document
    except CheckError:
        return WITHHELD
