"""Check and redact an agent framework's list of messages. In these functions, a failed check counts as a block."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from promptweir.core.errors import CheckError
from promptweir.core.messages import GuardInput, Part
from promptweir.core.verdict import Verdict
from promptweir.enforcement.attribution import BlockAttributor, BlockedParts
from promptweir.enforcement.redaction import redact_blocked_parts
from promptweir.formats.base import DEFINITION_ROLE
from promptweir.formats.generic import PartExtractor, extract_parts, extract_untrusted_parts
from promptweir.formats.json_values import Json
from promptweir.formats.pasted_documents import add_pasted_documents
from promptweir.formats.replacement import replace_parts
from promptweir.formats.tool_results import assign_tool_roles
from promptweir.screen.guard import Guard
from promptweir.screen.segments import WITHHELD


def check_messages(guard: Guard, messages: Sequence[Any]) -> Verdict:
    """Return the verdict on messages whose history has already been filtered."""
    tool_roles, document_tags = guard.default_policy.tool_roles, guard.settings.serve.quotable_tags
    try:
        parts = [*extract_untrusted_parts(messages, "user", (), tool_roles, document_tags)]
        verdict, _ = _create_attributor(guard).check_parts(parts)
    except CheckError as error:
        verdict = Verdict.from_error(str(error), guard.model_version)
    return guard.notify_listener(verdict)


def is_definition_blocked(guard: Guard, definition: Json) -> bool:
    """Check a tool's name, description and schema. The guard's listener receives the verdict only if it is a block."""
    try:
        parts = [
            part.copy_with_overrides(role=DEFINITION_ROLE)
            for part in PartExtractor().extract_fields(definition, "tool", 0)
        ]
        verdict = guard.copy_without_listener().check(parts)
    except CheckError as error:
        verdict = Verdict.from_error(str(error), guard.model_version)
    return verdict.blocked and guard.notify_listener(verdict).blocked


def redact_system_documents(guard: Guard, content: Any) -> Any:
    """Return the `content` of a system prompt with each blocked document redacted or withheld."""
    message = {"role": "system", "content": content}
    parts = add_pasted_documents(extract_parts([message]), guard.settings.serve.quotable_tags)
    blocked_parts = _create_attributor(guard).find_blocked_parts(part for part in parts if part.kind == "document")
    for verdict in blocked_parts.values():
        guard.notify_listener(verdict)
    replacements = dict.fromkeys(blocked_parts, WITHHELD) | redact_blocked_parts(guard, blocked_parts)
    return replace_parts([message], replacements, placeholder=WITHHELD)[0]["content"]


def filter_messages(
    guard: Guard,
    messages: Sequence[Json],
    *,
    join_all_turns: bool = False,
    notify_allowed: bool = True,
    text_type: str = "text",
) -> tuple[list[Json], BlockedParts]:
    """Return `messages` with tool results and documents redacted, and the parts of the result that are still blocked.

    An unchanged message is the same object. With `join_all_turns`, a split attack is found at any depth of the history.
    The guard's listener receives each verdict that blocks a part. With `notify_allowed`, it receives the verdict on the
    conversation if nothing is blocked. `text_type` is the `type` of a text block.
    """
    verdict, blocked_parts = _find_blocked_parts(guard, messages, join_all_turns)
    verdicts = [verdict] if notify_allowed and not verdict.blocked and not blocked_parts else []
    if replacements := redact_blocked_parts(guard, blocked_parts):
        verdicts += [blocked_parts[part] for part in replacements]
        redacted_messages = replace_parts(messages, replacements, placeholder=WITHHELD, text_type=text_type)
        # A message that can only be removed whole is retained here, and reported as blocked.
        messages = [redacted_messages.get(index, message) for index, message in enumerate(messages)]
        _, blocked_parts = _find_blocked_parts(guard, messages, join_all_turns)
    for verdict in {verdict.id: verdict for verdict in (*verdicts, *blocked_parts.values())}.values():
        guard.notify_listener(verdict)
    return list(messages), blocked_parts


def _find_blocked_parts(guard: Guard, messages: Sequence[Json], join_all_turns: bool) -> tuple[Verdict, BlockedParts]:
    attributor = _create_attributor(guard)
    parts: list[Part] = []
    blocked_parts: BlockedParts = {}
    for index, message in enumerate(messages):
        try:
            parts += [part.copy_with_overrides(message=index) for part in extract_parts([message])]
        except CheckError as error:
            whole_message = Part(None, "user", index, path="", location=())
            blocked_parts[whole_message] = Verdict.from_error(str(error), guard.model_version)
    assigned_parts = assign_tool_roles(parts, messages, guard.default_policy.tool_roles)
    parts = [*add_pasted_documents(assigned_parts, guard.settings.serve.quotable_tags)]
    if (verdict := attributor.check_input(parts)).blocked or join_all_turns:
        blocked_parts |= attributor.find_blocked_parts(parts, join_all_turns=join_all_turns)
    return verdict, blocked_parts


def _create_attributor(guard: Guard) -> BlockAttributor:
    """The attributor checks many subsets of one input, and those verdicts must not reach the guard's listener."""
    check_input = partial(_check_input_fail_closed, guard.copy_without_listener())
    return BlockAttributor(check_input, guard.default_policy, guard.settings.joined_turns)


def _check_input_fail_closed(guard: Guard, guard_input: GuardInput) -> Verdict:
    try:
        return guard.check(guard_input)
    except CheckError as error:
        return Verdict.from_error(str(error), guard.model_version)
