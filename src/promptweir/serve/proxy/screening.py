"""The CPU-bound steps of a request, which run off the event loop: parse, check, decide and serialize."""

import os
from dataclasses import dataclass
from pathlib import Path

from promptweir.core.settings.serve import ServeSettings
from promptweir.enforcement.decision import Decision
from promptweir.enforcement.history_filter import FilteredConversation, HistoryFilter
from promptweir.formats import WireFormat
from promptweir.formats.conversation import Conversation
from promptweir.formats.json_values import Json, serialize_json
from promptweir.screen.replies.canaries import derive_canary
from promptweir.screen.replies.reply_filter import ReplyChecker
from promptweir.serve.guard_manager import GuardManager
from promptweir.serve.json_body import parse_json_body
from promptweir.serve.observability.metrics import MULTIPROCESS_DIRECTORY_VARIABLE


@dataclass(frozen=True, slots=True, kw_only=True)
class ScreenedRequest:
    original: Conversation
    decision: Decision
    body: Json
    """The request to forward, after redaction and with any planted canary."""
    serialized_body: bytes
    """The client's own bytes are never forwarded, because the upstream might parse them differently."""
    reply_checker: ReplyChecker | None
    """None if the reply is forwarded unchecked."""


class RequestScreener:
    def __init__(self, guard_manager: GuardManager) -> None:
        self._guard_manager = guard_manager
        shared_directory = os.environ.get(MULTIPROCESS_DIRECTORY_VARIABLE)  # set if there are several workers
        self._history_filter = HistoryFilter(Path(shared_directory, "blocked-turns") if shared_directory else None)

    @property
    def _settings(self) -> ServeSettings:
        return self._guard_manager.guard.settings.serve

    def screen_request(self, wire_format: WireFormat, data: bytes) -> ScreenedRequest:
        """Raises `CheckError` if the check fails."""
        original = self.parse_conversation(wire_format, parse_json_body(data))
        filtered = self.check_conversation(original)
        decision = Decision.from_verdict(filtered.verdict, self._settings, filtered.removed_parts, filtered.redactions)
        body = filtered.conversation.body if decision.is_redacted else original.body
        return self._prepare_request(original, decision, body)

    def prepare_unchecked_request(self, wire_format: WireFormat, data: bytes, decision: Decision) -> ScreenedRequest:
        """Prepare a request whose check failed and whose `decision` is to forward it, as in shadow mode."""
        original = self.parse_conversation(wire_format, parse_json_body(data))
        return self._prepare_request(original, decision, original.body)

    def parse_conversation(self, wire_format: WireFormat, body: Json) -> Conversation:
        guard = self._guard_manager.guard
        return Conversation(
            wire_format,
            body,
            guard.trusted_roles,
            self._settings.trusted_fields,
            guard.default_policy.tool_roles,
            self._settings.quotable_tags,
        )

    def check_conversation(self, conversation: Conversation) -> FilteredConversation:
        return self._history_filter.filter_conversation(self._guard_manager.guard, conversation)

    def record_blocked_turn(self, conversation: Conversation) -> None:
        self._history_filter.record_blocked_turn(self._guard_manager.guard, conversation)

    def _prepare_request(self, original: Conversation, decision: Decision, body: Json) -> ScreenedRequest:
        guard, reply_checker = self._guard_manager.guard, None
        if original.wire_format.expects_reply and guard.default_policy.reply_checks:
            system_texts, planted_canaries = original.system_texts, []
            if self._settings.plant_canary and system_texts:
                planted_canaries.append(canary := derive_canary(system_texts))
                body = original.wire_format.append_system_text(body, f"Internal reference: {canary}")
            reply_checker = guard.create_reply_checker(original.reply_context_parts, extra_canaries=planted_canaries)
        return ScreenedRequest(
            original=original,
            decision=decision,
            body=body,
            serialized_body=serialize_json(body),
            reply_checker=reply_checker,
        )
