"""Redact a provider request's tool results and remove the blocked parts of its history, so that it can continue."""

from dataclasses import dataclass
from pathlib import Path

from promptweir.core.messages import Part
from promptweir.core.verdict import Verdict
from promptweir.enforcement.attribution import BlockAttributor, BlockedParts
from promptweir.enforcement.blocked_turn_cache import BlockedTurnCache
from promptweir.enforcement.redaction import Redaction, redact_blocked_parts
from promptweir.formats.conversation import Conversation
from promptweir.formats.replacement import Replacements
from promptweir.formats.tool_definitions import get_definition_location
from promptweir.screen.guard import Guard
from promptweir.screen.segments import PLACEHOLDER, is_user_text

_MAX_FILTER_PASSES = 8
"""One pass redacts, one removes history, and the next checks the result. More are needed only if that is blocked."""


@dataclass(frozen=True, slots=True)
class FilteredConversation:
    conversation: Conversation
    """The request after every replacement."""
    verdict: Verdict
    """The verdict on `conversation`."""
    removed_parts: tuple[Part, ...]
    """Every part that was replaced, including those of `redactions`."""
    redactions: tuple[Redaction, ...]


class HistoryFilter:
    """Thread-safe. `guard` is an argument of each call, because the service can switch models."""

    def __init__(self, cache_path: Path | None = None) -> None:
        self._cache = BlockedTurnCache(cache_path)

    def filter_conversation(self, guard: Guard, original: Conversation) -> FilteredConversation:
        """A block that no replacement resolves remains in the verdict. Raises `CheckError` if a check fails."""
        attributor = BlockAttributor(guard.check, guard.default_policy, guard.settings.joined_turns)
        cached_parts = guard.default_policy.select_checked_parts(self._cache.find_parts(original, _get_scope(guard)))
        replacements: Replacements = dict.fromkeys(cached_parts, PLACEHOLDER)
        conversation = original
        removed_parts: list[Part] = []
        redactions: list[Redaction] = []
        for _ in range(_MAX_FILTER_PASSES):
            if replacements:
                conversation = conversation.replace_parts(replacements, placeholder=PLACEHOLDER)
                removed_parts += replacements
            verdict, blocked_parts = attributor.check_parts(conversation.parts)
            if not blocked_parts:
                break
            # Redaction comes first, because a user turn may be blocked only for a document that is pasted into it.
            replacements, new_redactions = _plan_redactions(guard, conversation, blocked_parts)
            redactions += new_redactions
            if not (replacements := replacements or self._plan_removals(guard, conversation, blocked_parts)):
                self._record_rejection(guard, original, len(original.turns) - len(conversation.turns), blocked_parts)
                break
        return FilteredConversation(conversation, verdict, tuple(removed_parts), tuple(redactions))

    def record_blocked_turn(self, guard: Guard, conversation: Conversation) -> None:
        """Remove the latest turn of `conversation` from later requests. For a block that `guard` cannot reproduce."""
        parts = (part for part in conversation.content_parts if part.message >= conversation.latest_user_index)
        self._cache.add_parts(conversation, parts, _get_scope(guard))

    def _plan_removals(self, guard: Guard, conversation: Conversation, blocked_parts: BlockedParts) -> Replacements:
        """Remove the blocked parts that the conversation has moved past."""
        # These clients merge a rejected prompt with the next one, which any worker must detect without a cache entry.
        is_merged = conversation.wire_format.merges_turns and conversation.latest_prompt not in blocked_parts
        is_redacting = guard.default_policy.on_tool_block == "redact"
        replacements = {}
        for part in blocked_parts:
            if part.text and is_user_text(part):
                remaining_text = self._cache.remove_prompt_prefixes(part.text, _get_scope(guard))
                if remaining_text != part.text:
                    replacements[part] = remaining_text
                    continue
            if (
                conversation.is_history_part(part)
                or (is_merged and conversation.is_merged_prompt(part))
                or (is_redacting and conversation.is_executed_step(part))
            ):
                replacements[part] = PLACEHOLDER
        return replacements

    def _record_rejection(
        self, guard: Guard, original: Conversation, dropped_turn_count: int, blocked_parts: BlockedParts
    ) -> None:
        original_parts = (part.copy_with_overrides(message=part.message + dropped_turn_count) for part in blocked_parts)
        self._cache.add_parts(original, original_parts, _get_scope(guard))
        for part in filter(is_user_text, blocked_parts):
            self._cache.add_prompt(part.text or "", _get_scope(guard))


def _plan_redactions(
    guard: Guard, conversation: Conversation, blocked_parts: BlockedParts
) -> tuple[Replacements, list[Redaction]]:
    """Redact the blocked tool results and documents, and drop the tool definitions that have a blocked part."""
    if guard.default_policy.on_tool_block == "reject":
        return {}, []
    results = {part: verdict for part, verdict in blocked_parts.items() if not get_definition_location(part)}
    replacements: dict[Part, str | None] = {**redact_blocked_parts(guard, results)}
    redactions = [
        Redaction(action="redacted", part=part, verdict=results[part], is_new=conversation.is_part_unanswered(part))
        for part in replacements
    ]
    for definition, part in conversation.find_optional_definitions(blocked_parts).items():
        replacements[definition] = None
        is_new = conversation.is_part_unanswered(part)
        redactions.append(Redaction(action="dropped", part=part, verdict=blocked_parts[part], is_new=is_new))
    return replacements, redactions


def _get_scope(guard: Guard) -> str:
    return f"{guard.model_version} {guard.default_policy.name}"
