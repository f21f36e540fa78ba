"""The screen's public API: an input and a policy in, a verdict out."""

import copy
import os
from collections.abc import AsyncIterable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, Self

from promptweir.core.allowlist import LabeledExpiries
from promptweir.core.cpu import get_cpu_count
from promptweir.core.detector import VerdictListener, notify_listener
from promptweir.core.errors import CheckError, InputTooLargeError
from promptweir.core.messages import GuardInput, Part, validate_batch
from promptweir.core.policy import Policy
from promptweir.core.settings import Settings
from promptweir.core.verdict import DEFAULT_POLICY_NAME, THREATS, Action, Evidence, Unchecked, Verdict
from promptweir.formats.generic import extract_parts, extract_untrusted_parts
from promptweir.screen.detectors.base import CheckContext
from promptweir.screen.models.loader import ScreenModel
from promptweir.screen.pipeline import DetectorPipeline
from promptweir.screen.redaction import RedactionResult, redact_flagged_sentences
from promptweir.screen.replies.streams import AsyncReplyStream, ReplyStream
from promptweir.screen.segments import extract_segments

if TYPE_CHECKING:  # imported on first use, because the Markdown parser would delay the first verdict
    from promptweir.screen.replies.reply_filter import ReplyChecker, ReplyFilter

MAX_PARTS = 100_000


class Guard:
    """Checks text for jailbreaks, prompt injection, harmful requests and toxicity.

    Create one and reuse it: it is thread-safe and fork-safe. Keyword arguments override `settings`, which by default
    are loaded from the file that `$PROMPTWEIR_CONFIG` names and from the environment.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        settings: Settings | None = None,
        on_verdict: VerdictListener | None = None,
        **overrides: Any,
    ) -> None:
        overrides |= {"model": model} if model is not None else {}
        self.settings = settings.apply_overrides(**overrides) if settings else Settings.load(**overrides)
        self.policies = {
            name: Policy.from_settings(self.settings, name) for name in (DEFAULT_POLICY_NAME, *self.settings.policies)
        }
        self.default_policy = self.policies[DEFAULT_POLICY_NAME]
        self._top_level_settings = self.settings
        self._pipeline = DetectorPipeline(self.settings)
        self._on_verdict = on_verdict

    @property
    def model(self) -> ScreenModel:
        return self._pipeline.model

    @property
    def model_version(self) -> str:
        return self._pipeline.model_version

    def check(
        self, text: GuardInput, *, role: str = "user", policy: str | Policy | None = None, all_spans: bool = False
    ) -> Verdict:
        """Check a text under `role`, or a list of chat messages under their own roles.

        With `role="tool"`, a list is a tool result, and all of it is checked under that role. `policy` is the name of
        a `[policies.NAME]` table. With `all_spans`, the check continues after the first block, and the evidence lists
        every flagged span. Raises `CheckError` if the check fails; treat that as a block.
        """
        return self.notify_listener(self._check_input(text, role, policy, all_spans, single_threaded=False))

    async def acheck(
        self, text: GuardInput, *, role: str = "user", policy: str | Policy | None = None, all_spans: bool = False
    ) -> Verdict:
        """Run `check` on a worker thread."""
        import asyncio

        return await asyncio.to_thread(self.check, text, role=role, policy=policy, all_spans=all_spans)

    def check_many(
        self,
        texts: Iterable[GuardInput],
        *,
        role: str | Iterable[str] = "user",
        policy: str | Policy | None = None,
        all_spans: bool = False,
    ) -> list[Verdict]:
        """Check `texts` in parallel and return their verdicts in order. `role` is one role, or one for each input.

        The verdict of an input whose check fails is a block, with `error` set.
        """
        inputs = validate_batch(texts)
        jobs = list(zip(inputs, repeat(role, len(inputs)) if isinstance(role, str) else role, strict=True))

        def run_job(job: tuple[GuardInput, str]) -> Verdict:
            try:
                return self._check_input(*job, policy, all_spans, single_threaded=len(jobs) > 1)
            except CheckError as error:
                return Verdict.from_error(str(error), self.model_version)

        with ThreadPoolExecutor(self.settings.threads or get_cpu_count()) as executor:
            return [self.notify_listener(verdict) for verdict in executor.map(run_job, jobs)]

    def redact_text(self, text: str, *, role: str = "tool", policy: str | Policy | None = None) -> RedactionResult:
        """Check `text` and, if it is blocked, replace its flagged sentences with a placeholder.

        The result's `text` is never blocked: if redaction fails or retains too little, the whole text is withheld.
        JSON stays valid JSON. `on_verdict` is called once, for the input. Raises `CheckError` as `check` does.
        """
        if not isinstance(text, str):
            raise CheckError(f"redact_text takes a string, not {type(text).__name__}. Serialize it with json.dumps.")
        check_text = partial(self._check_input, role=role, policy=policy, all_spans=True, single_threaded=False)
        return redact_flagged_sentences(text, self.check(text, role=role, policy=policy), check_text)

    async def aredact_text(
        self, text: str, *, role: str = "tool", policy: str | Policy | None = None
    ) -> RedactionResult:
        """Run `redact_text` on a worker thread."""
        import asyncio

        return await asyncio.to_thread(self.redact_text, text, role=role, policy=policy)

    def check_reply(self, text: str, *, messages: GuardInput = (), policy: str | Policy | None = None) -> Verdict:
        """Check a model's reply for harmful text, leaked secrets and URLs that a client would load by itself.

        `messages` is the request, which supplies the system prompt and the URLs that the reply may load. It is not
        checked. Raises `CheckError` if the check fails; treat that as a block.
        """
        return self.redact_reply(text, messages=messages, policy=policy).verdict

    async def acheck_reply(
        self, text: str, *, messages: GuardInput = (), policy: str | Policy | None = None
    ) -> Verdict:
        """Run `check_reply` on a worker thread."""
        import asyncio

        return await asyncio.to_thread(self.check_reply, text, messages=messages, policy=policy)

    def redact_reply(
        self, text: str, *, messages: GuardInput = (), policy: str | Policy | None = None
    ) -> RedactionResult:
        """Run `check_reply`, and also return the text to display: the reply without its blocked URLs, or a refusal."""
        reply_filter = self.create_reply_checker(messages, policy).filter_text(text)
        return RedactionResult(
            text=self.settings.serve.refusal if reply_filter.is_stopped else reply_filter.read_text(),
            verdict=self.notify_listener(reply_filter.verdict),
            removed_spans=reply_filter.removed_spans,
            withheld=reply_filter.is_stopped,
        )

    def check_reply_stream(
        self, deltas: Iterable[str], *, messages: GuardInput = (), policy: str | Policy | None = None
    ) -> ReplyStream:
        """Return an iterator of the text to display, which applies `redact_reply` while `deltas` arrive."""
        reply_filter = self._create_reply_filter(messages, policy)
        return ReplyStream(deltas, reply_filter, self.settings.serve.refusal, self.notify_listener)

    def acheck_reply_stream(
        self, deltas: AsyncIterable[str], *, messages: GuardInput = (), policy: str | Policy | None = None
    ) -> AsyncReplyStream:
        """The form of `check_reply_stream` for `async for`."""
        create_filter = partial(self._create_reply_filter, messages, policy)
        return AsyncReplyStream(deltas, create_filter, self.settings.serve.refusal, self.notify_listener)

    def create_reply_checker(
        self, messages: GuardInput = (), policy: str | Policy | None = None, extra_canaries: Collection[str] = ()
    ) -> "ReplyChecker":
        from promptweir.screen.replies.reply_filter import ReplyChecker

        request_parts = [*extract_parts(() if messages is None else messages)]
        return ReplyChecker(self._pipeline, self.settings, self.get_policy(policy), request_parts, extra_canaries)

    def _create_reply_filter(self, messages: GuardInput, policy: str | Policy | None) -> "ReplyFilter":
        return self.create_reply_checker(messages, policy).create_filter()

    def notify_listener(self, verdict: Verdict) -> Verdict:
        """Pass `verdict` to the `on_verdict` callback, and return it."""
        return notify_listener(verdict, self._on_verdict)

    def get_policy(self, policy: str | Policy | None) -> Policy:
        """Resolve the `policy` argument of a check. Raises `CheckError` for an unknown name."""
        if not isinstance(policy, str):
            return policy or self.default_policy
        if policy not in self.policies:
            raise CheckError(f"Unknown policy. Use one of: {', '.join(self.policies)}.")
        return self.policies[policy]

    def copy_with_policy(self, name: str) -> Self:
        """Return a guard that shares this one's model, cache and listener, and applies the policy `name` by default."""
        guard = copy.copy(self)
        guard.default_policy = self.get_policy(name)
        guard.settings = self._top_level_settings.resolve_policy(name)
        return guard

    def replace_labeled_entries(self, labeled_expiries: LabeledExpiries) -> None:
        """Replace the allowlist entries that come from review labels, in this guard and all of its copies."""
        for policy in self.policies.values():
            policy.allowlist.replace_labeled_entries(labeled_expiries)

    def copy_without_listener(self) -> Self:
        """Return a guard that shares this one's model and cache, and does not call `on_verdict`."""
        guard = copy.copy(self)
        guard._on_verdict = None
        return guard

    def _check_input(
        self, text: GuardInput, role: str, policy: str | Policy | None, all_spans: bool, *, single_threaded: bool
    ) -> Verdict:
        policy = self.default_policy if policy is None else self.get_policy(policy)
        try:
            parts = self._extract_bounded_parts(text, role, policy, all_spans)
            context = CheckContext(self.settings.max_windows, single_threaded, all_spans)
            return self._check_parts(parts, policy, context)
        except CheckError:
            raise
        except Exception as error:  # the exception's message might quote the input
            raise CheckError(f"The check failed with {type(error).__name__}.") from error

    def _extract_bounded_parts(self, text: GuardInput, role: str, policy: Policy, all_spans: bool) -> list[Part]:
        parts, character_count, document_tags = [], 0, self.settings.serve.quotable_tags
        for part in extract_untrusted_parts(text, role, policy.trusted_roles, policy.tool_roles, document_tags):
            if policy.allowlist.contains_text(part.text, part.role):
                continue
            parts.append(part)
            character_count += len(part.text or "")
            if len(parts) > MAX_PARTS:
                raise InputTooLargeError(f"The input has more than {MAX_PARTS:,} strings. Send fewer.")
        if character_count > self.settings.max_chars:
            self._validate_uncached_size(parts, policy, all_spans)
        return parts

    def _validate_uncached_size(self, parts: list[Part], policy: Policy, all_spans: bool) -> None:
        """A cached string does not count toward `max_chars`. A pasted document counts in the string that holds it."""
        character_count, max_chars = 0, self.settings.max_chars
        for part in parts:
            if not part.text or part.kind == "document":
                continue
            if len(part.text) > max_chars or not self._pipeline.is_cached(part.text, part.role, policy, all_spans):
                character_count += len(part.text)
            if character_count > max_chars:
                raise InputTooLargeError(
                    f"The input is over the limit of {max_chars:,} characters. Send less, or raise max_chars."
                )

    def _check_parts(self, parts: list[Part], policy: Policy, context: CheckContext) -> Verdict:
        action, scores = Action.ALLOW, dict.fromkeys(THREATS, 0.0)
        evidence: list[Evidence] = []
        unchecked = [
            Unchecked(message=part.message, part=part.path, reason="not text") for part in parts if part.text is None
        ]
        for segment in extract_segments(parts, self.settings.joined_turns):
            result = self._pipeline.score_segment(segment.text, segment.role, policy, context)
            for threat, score in result.scores.items():
                if score > scores[threat]:
                    scores[threat] = score
            if result.unchecked_reason and len(segment.slices) == 1:
                part = segment.slices[0].part
                unchecked.append(Unchecked(message=part.message, part=part.path, reason=result.unchecked_reason))
            if result.max_score < policy.min_flagged_score:
                continue
            segment_action = policy.decide_action(segment.role, result.scores)
            segment_evidence = [mapped for item in result.evidence for mapped in segment.map_evidence_to_parts(item)]
            if segment_action.severity > action.severity:
                action, evidence = segment_action, segment_evidence + evidence
            else:
                evidence += segment_evidence
            if action is Action.BLOCK and not context.all_spans:
                break
        if unchecked and policy.unchecked_action.severity > action.severity:
            action = policy.unchecked_action
        return Verdict(
            action=action,
            score=max(scores.values()),
            scores=scores,
            category=evidence[0].category if evidence else None,
            evidence=tuple(evidence),
            unchecked=tuple(unchecked),
            model_version=self.model_version,
            policy=policy.name,
            timings_ms=context.timings_ms,
            parts=tuple(parts),
        )
