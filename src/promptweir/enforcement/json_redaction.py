"""Checks and redacts every string of a parsed JSON value, such as an MCP result or the tool output in a hook event."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from promptweir.core.errors import CheckError
from promptweir.core.messages import Part, Role
from promptweir.core.verdict import Action, Verdict
from promptweir.formats.generic import PartExtractor
from promptweir.formats.replacement import replace_parts
from promptweir.screen.guard import Guard
from promptweir.screen.segments import WITHHELD

_IMAGE_DATA_URL = re.compile(r"data:image/[\w.+-]{1,20};base64,[A-Za-z0-9+/=]*\s*")


@dataclass(frozen=True, slots=True)
class JsonRedaction:
    verdict: Verdict
    """The verdict on the input. If the check failed, it is a block with `error` set."""
    value: Any = field(default=None, repr=False)
    """The input itself unless `verdict.blocked`. Otherwise a redacted copy, or None if all of it must be withheld."""

    @property
    def is_withheld(self) -> bool:
        return self.verdict.blocked and self.value is None


class JsonRedactor:
    """Its methods never raise `CheckError`, and call the guard's `on_verdict` at most once."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self._silent_guard = guard, guard.copy_without_listener()
        self._policy = guard.default_policy

    def check_value(self, value: Any, role: Role) -> Verdict:
        return self._guard.notify_listener(self._compute_verdict(value, role))

    def redact_tool_result(self, value: Any, tool_name: str) -> JsonRedaction:
        """Call `redact_value` with the role that the policy's `tool_roles` assigns to `tool_name`."""
        role = self._policy.tool_roles.get(tool_name, "tool")
        if role == "trusted":
            return JsonRedaction(
                Verdict(action=Action.ALLOW, score=0.0, model_version=self._guard.model_version), value
            )
        return self.redact_value(value, role)

    def redact_value(self, value: Any, role: Role) -> JsonRedaction:
        """Redact blocked strings. Delete a blocked key with its value, and a blocked attachment with its block."""
        verdict = self.check_value(value, role)
        if not verdict.blocked:
            return JsonRedaction(verdict, value)
        try:
            replacements = dict(self._compute_replacements(verdict))
        except CheckError:
            return JsonRedaction(verdict)
        if not replacements:  # the check failed, or the strings are blocked only when joined
            return JsonRedaction(verdict)
        redacted_value = (
            replace_parts([{"content": value}], replacements, placeholder=WITHHELD).get(0, {}).get("content")
        )
        return JsonRedaction(verdict, None if self._compute_verdict(redacted_value, role).blocked else redacted_value)

    def _compute_verdict(self, value: Any, role: Role) -> Verdict:
        try:
            return self._silent_guard.check(list(_extract_value_parts(value, role)))
        except CheckError as error:
            return Verdict.from_error(str(error), self._guard.model_version)

    def _compute_replacements(self, verdict: Verdict) -> Iterator[tuple[Part, str | None]]:
        for part in verdict.parts:
            if part.text is not None:
                result = self._silent_guard.redact_text(part.text, role=part.role)
                if result.verdict.blocked:
                    yield part, None if part.kind == "attachment" else result.text
            elif self._policy.unchecked_action is Action.BLOCK:
                yield part, None


def _extract_value_parts(value: Any, role: Role) -> Iterator[Part]:
    for part in PartExtractor().extract_fields({"content": value}, role, 0):
        if part.text and _IMAGE_DATA_URL.fullmatch(part.text):
            if "icons" not in part.location:  # an MCP icon is shown to the user, and not to the model
                yield Part(None, part.role, part.message, part.path, part.location, part.kind)
        else:  # a resource that is embedded in an MCP prompt is a document
            yield part.copy_with_overrides(role="tool") if role == "user" and "resource" in part.location else part
