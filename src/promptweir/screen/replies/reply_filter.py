"""Applies the reply checks to one text, which may arrive in pieces."""

import io
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from promptweir.core.errors import CheckError, InputTooLargeError
from promptweir.core.messages import Part
from promptweir.core.policy import REPLY_CHECKS, Policy, ReplyCheck
from promptweir.core.settings import Settings
from promptweir.core.verdict import Action, Category, Evidence, Threat, Verdict
from promptweir.screen.normalize.normalized_text import Span
from promptweir.screen.pipeline import DetectorPipeline
from promptweir.screen.replies.allowed_urls import AllowedUrls
from promptweir.screen.replies.harm import CHECKPOINT_CHARS, HarmScanner
from promptweir.screen.replies.leaks import LeakScanner
from promptweir.screen.replies.url_edits import TextEdit, apply_edits
from promptweir.screen.replies.url_scanner import UrlScanner

STEP_BYTES = 32
"""A stream is checked at its first delta, and then after this much new UTF-8 text: about 8 tokens."""


class ReplyChecker:
    """The reply checks of one request, whose strings are `request_parts`."""

    def __init__(
        self,
        pipeline: DetectorPipeline,
        settings: Settings,
        policy: Policy,
        request_parts: Sequence[Part],
        extra_canaries: Collection[str] = (),
    ) -> None:
        self.pipeline, self.policy, self.max_chars = pipeline, policy, settings.max_chars
        # The model's own turns are excluded, or it could allow a URL by first writing it as a link.
        request_texts = (part.text for part in request_parts if part.text and part.role != "assistant")
        self.allowed_urls = AllowedUrls(policy.allowed_link_hosts, request_texts)
        self.leak_scanner: LeakScanner | None = None
        if "leaks" in policy.reply_checks:
            serve = settings.serve
            canaries = [*(canary.get_secret_value() for canary in serve.canaries), *extra_canaries]
            system_texts = (part.text for part in request_parts if part.text and part.role == "system")
            scanner = LeakScanner(canaries, system_texts, serve.leak_letters, serve.quotable_tags)
            self.leak_scanner = scanner if scanner.has_secrets else None

    def create_filter(self, checks: Collection[ReplyCheck] = REPLY_CHECKS) -> "ReplyFilter":
        """Return a filter that applies those of `checks` that the policy enables."""
        return ReplyFilter(self, {*checks} & {*self.policy.reply_checks})

    def filter_text(self, text: str, checks: Collection[ReplyCheck] = REPLY_CHECKS) -> "ReplyFilter":
        """Return the finished filter of a complete `text`."""
        reply_filter = self.create_filter(checks)
        reply_filter.append_text(text)
        reply_filter.finish_text()
        return reply_filter

    def create_block_verdict(self, evidence: Evidence) -> Verdict:
        return Verdict(
            action=Action.BLOCK,
            score=evidence.score,
            scores={evidence.threat: evidence.score},
            category=evidence.category,
            evidence=(evidence,),
            model_version=self.pipeline.model_version,
            policy=self.policy.name,
        )


class ReplyFilter:
    """`append_text` only buffers. `check_text` and `finish_text` are CPU-bound. All three can raise `CheckError`."""

    def __init__(self, checker: ReplyChecker, checks: Collection[ReplyCheck]) -> None:
        self._checker = checker
        self._buffer = io.StringIO(newline="")
        self._length = self._scanned_chars = self._cleared_chars = self._read_chars = self._unchecked_bytes = 0
        self._stop_evidence: Evidence | None = None
        leak_scanner = checker.leak_scanner if "leaks" in checks else None
        self._leak_scanner = leak_scanner.create_text_scanner() if leak_scanner else None
        self._url_scanner = UrlScanner(checker.allowed_urls) if "links" in checks else None
        self._harm_scanner = (
            HarmScanner(checker.pipeline, checker.policy.reply_policy, self._get_text) if "harmful" in checks else None
        )

    @property
    def is_check_due(self) -> bool:
        return self._unchecked_bytes >= (STEP_BYTES if self._cleared_chars else 1)

    @property
    def is_stopped(self) -> bool:
        """Whether the reply is harmful or leaks a secret, so that no more of it may be delivered."""
        return self._stop_evidence is not None

    @property
    def readable_chars(self) -> int:
        """The number of input characters that are cleared and not yet read."""
        return (self._url_scanner.cleared_chars if self._url_scanner else self._cleared_chars) - self._read_chars

    @property
    def awaits_checkpoint(self) -> bool:
        return self._harm_scanner is not None and self._harm_scanner.awaits_checkpoint

    @property
    def edits(self) -> Sequence[TextEdit]:
        return self._url_scanner.edits if self._url_scanner else ()

    @property
    def removed_spans(self) -> tuple[Span, ...]:
        return ((0, self._length),) if self.is_stopped else tuple((edit.start, edit.end) for edit in self.edits)

    def append_text(self, delta: str) -> None:
        if not isinstance(delta, str):
            raise CheckError(f"A reply must be a string, not {type(delta).__name__}.")
        if self._length + len(delta) > (max_chars := self._checker.max_chars):
            raise InputTooLargeError(f"The reply is over the limit of {max_chars:,} characters. Raise max_chars.")
        self._buffer.seek(self._length)
        self._length += self._buffer.write(delta)
        self._unchecked_bytes += len(delta.encode(errors="replace"))

    def check_text(self, *, is_paused: bool = False) -> None:
        """Clear what can be cleared. `is_paused` means that no more text may arrive for a long time."""
        with _convert_errors():
            self._scan_new_text()
            if self.is_stopped or (self._leak_scanner and self._leak_scanner.update_withholding_state()):
                return
            self._unchecked_bytes = 0
            if self._harm_scanner:
                self._harm_scanner.precheck_text(self._length, is_paused=is_paused)
            self._clear_text(self._harm_scanner.cleared_chars if self._harm_scanner else self._length)
            if self._url_scanner and is_paused:
                self._url_scanner.release_exclamation_mark()

    def finish_text(self) -> None:
        with _convert_errors():
            self._scan_new_text()
            self._score_checkpoint(is_final=True)
            if not self.is_stopped:
                self._clear_text(self._length)
                if self._url_scanner:
                    self._url_scanner.finish_text()

    def read_text(self, char_count: int | None = None) -> str:
        """Return the edited text of the next `char_count` input characters. The default is `readable_chars`."""
        start = self._read_chars
        self._read_chars = end = start + (self.readable_chars if char_count is None else char_count)
        first_index = bisect_right(self.edits, start, key=lambda edit: edit.end)
        last_index = bisect_left(self.edits, end, key=lambda edit: edit.start)
        return apply_edits(self._get_text(start, end), self.edits[first_index:last_index], start)

    @cached_property
    def verdict(self) -> Verdict:
        """The verdict on the input, which a removed URL makes a block. Read it once the text has ended or stopped."""
        verdict = self.build_output_verdict()
        return replace(verdict, action=Action.BLOCK) if self.edits else verdict

    def build_output_verdict(self) -> Verdict:
        """Return the verdict on the edited text: a block only if the reply is stopped."""
        if self._stop_evidence:
            verdict = self._checker.create_block_verdict(self._stop_evidence)
        else:
            harm = self._harm_scanner
            evidence = (*map(_create_url_evidence, self.edits), *(harm.evidence if harm else ()))
            scores: dict[Threat, float] = {"harmful": harm.score} if harm else {}
            scores |= {"attack": 1.0} if self.edits else {}
            verdict = Verdict(
                action=Action.REVIEW if evidence else Action.ALLOW,
                score=max(scores.values(), default=0.0),
                scores=scores,
                category=evidence[0].category if evidence else None,
                evidence=evidence,
                model_version=self._checker.pipeline.model_version,
                policy=self._checker.policy.name,
            )
        return replace(verdict, parts=(Part(self._buffer.getvalue(), "assistant", path="reply"),))

    def _get_text(self, start: int, end: int) -> str:
        self._buffer.seek(start)
        return self._buffer.read(end - start)

    def _scan_new_text(self) -> None:
        """Scan one checkpoint interval at a time, so that the first finding does not depend on the delta sizes."""
        while self._scanned_chars < self._length and not self.is_stopped:
            start = self._scanned_chars
            if start and start % CHECKPOINT_CHARS == 0:
                self._score_checkpoint(is_final=False)
            self._scanned_chars = min(self._length, start - start % CHECKPOINT_CHARS + CHECKPOINT_CHARS)
            if self._leak_scanner and not self.is_stopped:
                self._stop_evidence = self._leak_scanner.scan_delta(self._get_text(start, self._scanned_chars))

    def _score_checkpoint(self, *, is_final: bool) -> None:
        if self._harm_scanner and not self.is_stopped:
            self._harm_scanner.score_checkpoint(self._scanned_chars, is_final=is_final)
            if self._harm_scanner.action is Action.BLOCK:
                self._stop_evidence = self._harm_scanner.evidence[0]

    def _clear_text(self, end: int) -> None:
        if self._url_scanner:
            self._url_scanner.scan_delta(self._get_text(self._cleared_chars, end))
        self._cleared_chars = end


def _create_url_evidence(edit: TextEdit) -> Evidence:
    return Evidence(
        layer="output",
        threat="attack",
        score=1.0,
        reason="the reply loads a URL that is not in the request",
        span=(edit.start, edit.end),
        category=Category.DATA_EXFILTRATION,
        part="reply",
    )


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except CheckError:
        raise
    except Exception as error:  # the exception's message might quote the reply
        raise CheckError(f"The reply check failed with {type(error).__name__}.") from error
