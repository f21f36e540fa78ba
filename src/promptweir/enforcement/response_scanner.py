"""Applies the reply checks to the interleaved texts of a provider's reply, and rewrites the displayed ones."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence

from promptweir.core.errors import CheckError
from promptweir.core.policy import ReplyCheck
from promptweir.core.verdict import Action, Evidence, Verdict
from promptweir.formats.base import TextDelta
from promptweir.formats.displayed_text import ANSWER_CHANNEL, DisplayedField
from promptweir.screen.replies.leaks import LeakScanner, LeakTextScanner
from promptweir.screen.replies.reply_filter import ReplyChecker, ReplyFilter

_TextKey = tuple[Hashable, str]
_LINK_CHECKS: tuple[ReplyCheck, ...] = ("links",)


class ResponseScanner:
    """The state of one reply. Every text is scanned for leaks, displayed text for URLs, and the answer for harm.

    `add_event` is cheap, and `run_checks` is CPU-bound. A check that fails stops the reply.
    """

    def __init__(self, checker: ReplyChecker, answer_checks: Collection[ReplyCheck] = ("harmful", "links")) -> None:
        self._checker, self._answer_checks = checker, answer_checks
        self._leak_scanner = StreamLeakScanner(checker.leak_scanner) if checker.leak_scanner else None
        self._filters: dict[_TextKey, ReplyFilter] = {}
        self._active_keys: set[_TextKey] = set()
        self._paused_keys: set[_TextKey] = set()
        self._snapshots: list[list[DisplayedField]] = []
        self._snapshot_verdict: Verdict | None = None
        self.stop_verdict: Verdict | None = None
        """Set once the reply must be stopped."""
        self.has_edits = False

    @property
    def is_check_due(self) -> bool:
        return bool(self._paused_keys or self._snapshots) or any(item.is_check_due for item in self._filters.values())

    @property
    def requires_holdback(self) -> bool:
        """Whether every event must be withheld, including those whose text is cleared."""
        is_leak_possible = self._leak_scanner is not None and self._leak_scanner.requires_holdback
        return is_leak_possible or any(item.awaits_checkpoint for item in self._filters.values())

    def add_event(self, deltas: Iterable[TextDelta], fields: Sequence[DisplayedField]) -> None:
        """`deltas` are all the strings of the event, and `fields` are the displayed ones."""
        if self._leak_scanner and (evidence := self._leak_scanner.scan_event(deltas)):
            self.stop_verdict = self._checker.create_block_verdict(evidence)
            return
        if snapshot := [field._replace(is_snapshot=False) for field in fields if field.is_snapshot]:
            self._snapshots.append(snapshot)
        new_fields = [field for field in fields if not field.is_snapshot]
        try:
            for field in new_fields:
                self._get_filter(field).append_text(field.text)
        except CheckError as error:
            self._record_failure(error)
        # A text pauses when its choice continues with something else, such as a tool call, or finishes.
        continued_keys = {(field.choice, field.channel) for field in new_fields if not field.is_last}
        choices = {field.choice for field in new_fields}
        self._active_keys |= {(field.choice, field.channel) for field in new_fields}
        paused_keys = {key for key in self._active_keys - continued_keys if not choices or key[0] in choices}
        self._active_keys -= paused_keys
        self._paused_keys |= paused_keys

    def run_checks(self, *, is_final: bool = False) -> None:
        """Check the text that is due, or with `is_final` all of it."""
        paused_keys, snapshots, self._paused_keys, self._snapshots = self._paused_keys, self._snapshots, set(), []
        try:
            for key, reply_filter in self._filters.items():
                if is_final:
                    reply_filter.finish_text()
                elif key in paused_keys or reply_filter.is_check_due:
                    reply_filter.check_text(is_paused=key in paused_keys)
                self.has_edits |= bool(reply_filter.edits)
                if reply_filter.is_stopped:
                    self.stop_verdict = reply_filter.build_output_verdict()
                    return
        except CheckError as error:
            self._record_failure(error)
        for snapshot in snapshots:
            self._rewrite_snapshot(snapshot)

    def is_event_cleared(self, fields: Sequence[DisplayedField]) -> bool:
        """Whether the text of the oldest unreleased event, which has `fields`, may be sent."""
        char_counts: Counter[_TextKey] = Counter()
        for field in fields:
            if not field.is_snapshot:
                char_counts[field.choice, field.channel] += len(field.text)
        return all(self._filters[key].readable_chars >= char_count for key, char_count in char_counts.items())

    def rewrite_fields(self, fields: Sequence[DisplayedField]) -> None:
        """Apply the edits in place. Call it once for each cleared event, in order."""
        for field in fields:
            if not field.is_snapshot:
                field.container[field.key] = self._get_filter(field).read_text(len(field.text))

    def filter_reply(self, texts: Iterable[str], fields: Sequence[DisplayedField]) -> None:
        """Check a complete reply, and rewrite `fields` unless it is stopped."""
        fields = [field._replace(is_snapshot=False) for field in fields]
        self.add_event(map(TextDelta, texts), fields)
        if self.stop_verdict is None:
            self.run_checks(is_final=True)
        if self.stop_verdict is None:
            self.rewrite_fields(fields)

    def check_read_only_texts(self, texts: Sequence[str], data_texts: Iterable[str] = ()) -> None:
        """Check a complete reply that cannot be rewritten, so that a blocked URL in `texts` stops it."""
        fields = [DisplayedField({"text": text}, "text", choice=index) for index, text in enumerate(texts)]
        self.filter_reply([*texts, *data_texts], fields)
        if self.stop_verdict is None:
            self.stop_verdict = next((item.verdict for item in self._filters.values() if item.edits), None)

    def build_verdict(self) -> Verdict | None:
        """Return the verdict on the text as it is delivered, or None if that is "allow"."""
        if self.stop_verdict is not None:
            return self.stop_verdict
        verdicts = [*(item.build_output_verdict() for item in self._filters.values()), self._snapshot_verdict]
        flagged_verdicts = (item for item in verdicts if item is not None and item.action is not Action.ALLOW)
        return max(flagged_verdicts, key=lambda verdict: verdict.score, default=None)

    def _get_filter(self, field: DisplayedField) -> ReplyFilter:
        if (key := (field.choice, field.channel)) not in self._filters:
            checks = self._answer_checks if field.channel == ANSWER_CHANNEL else _LINK_CHECKS
            self._filters[key] = self._checker.create_filter(checks)
        return self._filters[key]

    def _rewrite_snapshot(self, fields: list[DisplayedField]) -> None:
        """An answer that has arrived as deltas is not scored for harm again."""
        is_scored = any(channel == ANSWER_CHANNEL for _, channel in self._filters)
        scanner = ResponseScanner(self._checker, _LINK_CHECKS if is_scored else self._answer_checks)
        scanner.filter_reply((), fields)
        self.has_edits |= scanner.has_edits
        if scanner.stop_verdict is not None:
            self.stop_verdict = scanner.stop_verdict
        elif (verdict := scanner.build_verdict()) is not None:
            self._snapshot_verdict = verdict

    def _record_failure(self, error: CheckError) -> None:
        self.stop_verdict = Verdict.from_error(str(error), self._checker.pipeline.model_version)


class StreamLeakScanner:
    """Scans the interleaved texts of one stream, with separate state for each choice and channel."""

    def __init__(self, scanner: LeakScanner) -> None:
        self._scanner = scanner
        self._text_scanners: dict[Hashable, LeakTextScanner] = {}
        self._held_choices: set[Hashable] = set()

    @property
    def requires_holdback(self) -> bool:
        return bool(self._held_choices)

    def scan_event(self, deltas: Iterable[TextDelta]) -> Evidence | None:
        """Scan the `deltas` of one event, and return evidence if the stream must stop before that event."""
        updated_choices, held_choices = set(), set()
        for text, channel, choice in deltas:
            if channel is None or not text:
                if evidence := self._scanner.scan_texts([text]):
                    return evidence
                continue
            if (choice, channel) not in self._text_scanners:
                self._text_scanners[choice, channel] = self._scanner.create_text_scanner()
            updated_choices.add(choice)
            if evidence := self._text_scanners[choice, channel].scan_delta(text):
                return evidence
            if self._text_scanners[choice, channel].update_withholding_state():
                held_choices.add(choice)
        # Only a choice's latest channels count. Otherwise a finished channel could hold back the rest of the stream.
        self._held_choices = (self._held_choices - updated_choices) | held_choices
        return None
