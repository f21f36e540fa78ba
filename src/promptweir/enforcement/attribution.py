"""Attribute the block of a conversation to the parts that caused it."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from promptweir.core.messages import Part
from promptweir.core.policy import Policy
from promptweir.core.verdict import Action, Verdict
from promptweir.screen.segments import PLACEHOLDERS, TextSegment, is_user_text, join_user_turns

BlockedParts = dict[Part, Verdict]
"""Each part to remove, with the verdict that blocked it."""

_NEUTRAL_TEXT = "Thank you."


@dataclass(frozen=True, slots=True)
class BlockAttributor:
    check_input: Callable[[str | Sequence[Part]], Verdict]
    """Checks under `policy`. It may raise `CheckError`, or return a block with `error` set."""
    policy: Policy
    joined_turns: int

    def check_parts(self, parts: Sequence[Part]) -> tuple[Verdict, BlockedParts]:
        """Return the verdict on `parts` and, if it is a block, the parts to remove before checking again."""
        verdict = self.check_input(parts)
        if not verdict.blocked or verdict.error:
            return verdict, {}
        if blocked_parts := self.find_blocked_parts(parts):
            return verdict, blocked_parts
        # Only the join of turns that were already accepted is blocked, so the latest turn is checked without them.
        latest_index = max((part.message for part in parts if is_user_text(part)), default=0)
        return self.check_input([part for part in parts if part.message >= latest_index or not is_user_text(part)]), {}

    def find_blocked_parts(self, parts: Iterable[Part], *, join_all_turns: bool = False) -> BlockedParts:
        """Return each part that is blocked within its message, or that completes an attack split over user turns.

        Without `join_all_turns`, split attacks are searched for only if the remaining parts are still blocked.
        """
        parts_by_message: dict[int, list[Part]] = defaultdict(list)
        for part in self.policy.select_checked_parts(parts):
            parts_by_message[part.message].append(part)
        blocked_parts: BlockedParts = {}
        for message_parts in parts_by_message.values():
            blocked_parts |= self._find_blocked_in_message(message_parts)
        remaining_parts = [part for part in chain(*parts_by_message.values()) if part not in blocked_parts]
        if join_all_turns or self.check_input(remaining_parts).blocked:
            blocked_parts |= self._find_split_attacks(parts_by_message.values(), blocked_parts)
        return blocked_parts

    def _find_blocked_in_message(self, parts: list[Part]) -> BlockedParts:
        if not self.check_input(parts).blocked:
            return {}
        # Parts are checked alone before they are joined, so that a harmless part next to an attack is retained.
        blocked_parts = {part: verdict for part in parts if (verdict := self.check_input([part])).blocked}
        while parts := [part for part in parts if part not in blocked_parts]:
            if not (verdict := self.check_input(parts)).blocked:
                break
            blocked_parts |= dict.fromkeys(self._select_blocking_parts(verdict, parts), verdict)
        return blocked_parts

    def _select_blocking_parts(self, verdict: Verdict, parts: list[Part]) -> list[Part]:
        """Return the parts with blocking evidence or, if the check failed and there is none, the longest parts."""
        parts_by_path = {part.path: part for part in parts}
        blocking_parts = []
        for evidence in verdict.evidence:
            part = parts_by_path[evidence.part]
            if self.policy.decide_action(part.role, {evidence.threat: evidence.score}) is Action.BLOCK:
                blocking_parts.append(part)
        max_length = max(len(part.text or "") for part in parts)
        return blocking_parts or [part for part in parts if 2 * len(part.text or "") >= max_length]

    def _find_split_attacks(self, messages: Iterable[list[Part]], blocked_parts: BlockedParts) -> BlockedParts:
        """Replay the user turns in order. Only the turn that completes an attack is blocked, as it was when sent."""
        completing_parts: BlockedParts = {}
        accepted_turns: deque[list[Part]] = deque(maxlen=self.joined_turns)
        follows_block = False
        for parts in messages:
            user_parts = [*filter(is_user_text, parts)]
            turn = [part for part in user_parts if part not in blocked_parts and part.text not in PLACEHOLDERS]
            while turn and (segment := join_user_turns([*chain(*accepted_turns), *turn], self.joined_turns)):
                verdict = self.check_input(segment.text)
                if not verdict.blocked or self._is_context_blocked(segment, follows_block):
                    break
                completing_parts |= dict.fromkeys(_select_parts_with_evidence(turn, segment, verdict) or turn, verdict)
                turn = [part for part in turn if part not in completing_parts]
            if turn:
                accepted_turns.append(turn)
            if user_parts:
                follows_block = len(turn) < len(user_parts)
        return completing_parts

    def _is_context_blocked(self, segment: TextSegment, follows_block: bool) -> bool:
        """Return whether the accepted turns in `segment` block any next turn, which would make the chat unusable.

        That happens when a text is blocked only in its truncated form, or when it scores just under the threshold.
        The second case is tested only if `follows_block`, because the first half of a split attack can score that high.
        """
        latest_index = segment.slices[-1].part.message
        context = " ".join(part_slice.text for part_slice in segment.slices if part_slice.part.message != latest_index)
        texts = [context, f"{context} {_NEUTRAL_TEXT}"] if follows_block else [context]
        return any(verdict.blocked and verdict.error is None for verdict in map(self.check_input, texts))


def _select_parts_with_evidence(parts: list[Part], segment: TextSegment, verdict: Verdict) -> list[Part]:
    """`verdict` is the verdict on `segment.text`, so its spans are mapped back to the parts."""
    part_evidence = chain.from_iterable(map(segment.map_evidence_to_parts, verdict.evidence))
    part_keys = {(evidence.message, evidence.part) for evidence in part_evidence}
    return [part for part in parts if (part.message, part.path) in part_keys]
