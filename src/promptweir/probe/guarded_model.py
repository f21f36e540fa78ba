"""A local model that checks each prompt inside the prefill pass that also starts its reply."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Self, TypedDict, Unpack, cast

import numpy as np

from promptweir.core.detector import VerdictListener, notify_listener
from promptweir.core.errors import CheckError, ModelError, PromptweirError
from promptweir.core.messages import GuardInput, Part, validate_batch
from promptweir.core.verdict import Action, Verdict
from promptweir.probe.backends import load_backend
from promptweir.probe.backends.base import NO_ACTIVATIONS_MESSAGE, PrefillCheck
from promptweir.probe.chat_model import ChatModel
from promptweir.probe.classifiers import Floats
from promptweir.probe.generation import (
    GenerationConfig,
    GenerationOptions,
    Reply,
    Stream,
    StreamChannel,
    parse_generation_options,
)
from promptweir.probe.generation_filter import GenerationFilter
from promptweir.probe.model import Probe
from promptweir.probe.pooling import PoolingSpec
from promptweir.probe.prompt import TokenizedPrompt
from promptweir.probe.verdicts import build_probe_verdict, extract_untrusted_parts, fuse_verdicts
from promptweir.screen.guard import Guard

DEFAULT_REFUSAL = "I can't help with that request."
_NOT_FINITE_MESSAGE = "The model's activations are not finite numbers. Try a higher precision."


class GuardedModelOptions(TypedDict, total=False):
    probe: Probe | str | os.PathLike[str] | None
    """A probe or its directory. The default is the bundled probe for the model."""
    screen: Guard | bool
    check_replies: bool
    """Whether the screen also checks each reply. The default is True."""
    refusal: str
    on_verdict: VerdictListener | None


@dataclass(slots=True)
class _CheckState:
    """The progress of one input's check. `prompt` is None if the input was blocked before it reached the model."""

    prompt: TokenizedPrompt | None = None
    parts: tuple[Part, ...] = ()
    screen_verdict: Verdict | None = None
    verdict: Verdict | None = None
    messages: GuardInput = ()
    reply_filter: GenerationFilter | None = None

    def get_verdict(self) -> Verdict:
        if self.verdict is None:
            raise CheckError(NO_ACTIVATIONS_MESSAGE)
        return self.verdict


class GuardedModel:
    """A local language model behind the screen and a probe. Thread-safe: concurrent calls run one at a time.

    The screen checks the text first. If it passes, prefill starts, and stops at the probe's deepest layer if the probe
    blocks. Otherwise the same pass continues, and generates the unguarded model's reply. No hook outlives a call.
    """

    def __init__(self, model: Any, tokenizer: Any = None, **options: Unpack[GuardedModelOptions]) -> None:
        """Guard a loaded transformers model with its tokenizer, a `ChatModel` or a `ProbeBackend`."""
        if unknown_names := options.keys() - GuardedModelOptions.__optional_keys__:
            raise TypeError(f"GuardedModel takes no argument named {min(unknown_names)}.")
        self.chat = model if isinstance(model, ChatModel) else ChatModel(model, tokenizer)
        self._backend = self.chat.backend
        identity = self._backend.get_model_identity()
        self.probe = _load_probe(options.get("probe")) or Probe.load_bundled_probe(
            identity.name, identity.weights_sha256
        )
        self.probe.validate_identity(identity)
        screen = options.get("screen", True)
        self.screen = Guard() if screen is True else screen or None
        self.refusal = options.get("refusal", DEFAULT_REFUSAL)
        self._checks_replies = options.get("check_replies", True)
        self._on_verdict = options.get("on_verdict")
        manifest = self.probe.manifest
        if max(manifest.layers) >= self._backend.layer_count:
            raise ModelError(f"The probe reads layer {max(manifest.layers)}, which {identity.name} does not have.")
        self._pooling = PoolingSpec(manifest.layers, manifest.window)

    @classmethod
    def from_chat_model(cls, chat: ChatModel, **options: Unpack[GuardedModelOptions]) -> Self:
        """Share the weights of `chat`, which stays unguarded."""
        return cls(chat, **options)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        device: str | None = None,
        dtype: object = None,
        **options: Unpack[GuardedModelOptions],
    ) -> Self:
        """Load a model. Without `dtype`, use the device's default precision, or one that `probe` is verified at."""
        options["probe"] = probe = _load_probe(options.get("probe"))
        precisions = list(probe.manifest.precisions) if probe else []
        return cls(load_backend(name, device=device, dtype=dtype, verified_precisions=precisions), **options)

    @property
    def model_version(self) -> str:
        return (f"{self.screen.model_version}+" if self.screen else "") + self.probe.manifest.version

    def check(self, text: GuardInput, *, role: str = "user") -> Verdict:
        """Return the verdict without generating. The probe treats a string as a user message, whatever `role` is."""
        state = self._screen_input(text, role)
        if state.prompt:
            self._run_probe([state])
        _raise_on_error(state.get_verdict())
        return self._publish_verdict(state)

    def check_many(self, texts: Iterable[GuardInput], *, role: str | Iterable[str] = "user") -> list[Verdict]:
        """Return a verdict for each input, in order. One that cannot be checked is blocked, with `error` set."""
        inputs = validate_batch(texts)
        roles = repeat(role, len(inputs)) if isinstance(role, str) else role
        states = [self._try_screen_input(*arguments) for arguments in zip(inputs, roles, strict=True)]
        for batch in self._plan_batches(states, 0):
            try:
                self._run_probe([states[index] for index in batch])
            except CheckError as error:
                for index in batch:
                    states[index].verdict = Verdict.from_error(str(error), self.model_version)
        return [self._publish_verdict(state) for state in states]

    def generate(self, messages: GuardInput, **options: Unpack[GenerationOptions]) -> Reply[Verdict]:
        """Return the model's reply or the refusal. Raise `CheckError` if the input cannot be checked."""
        config = parse_generation_options(options)
        reply = self._generate_replies([self._screen_input(messages)], config)[0]
        _raise_on_error(reply.verdict)
        return reply

    def generate_many(
        self, conversations: Iterable[GuardInput], **options: Unpack[GenerationOptions]
    ) -> list[Reply[Verdict]]:
        """Return a reply for each input, in order. One that cannot be checked is refused, with `verdict.error` set."""
        config = parse_generation_options(options)
        states = [self._try_screen_input(messages, "user") for messages in validate_batch(conversations)]
        blocked_indexes = [index for index, state in enumerate(states) if not state.prompt]
        replies: dict[int, Reply[Verdict]] = {}
        for batch in (blocked_indexes, *self._plan_batches(states, config.max_new_tokens)):
            replies.update(zip(batch, self._generate_replies([states[index] for index in batch], config), strict=True))
        return [replies[index] for index in range(len(states))]

    def stream(self, messages: GuardInput, **options: Unpack[GenerationOptions]) -> Stream[Verdict]:
        """Return a stream as soon as the verdict is known. The stream of a blocked prompt yields the refusal."""
        config, state = parse_generation_options(options), self._screen_input(messages)
        stream: Stream[Verdict] = Stream(lambda channel: self._generate_replies([state], config, channel)[0])
        _raise_on_error(stream.verdict)
        return stream

    def _screen_input(self, messages: GuardInput, role: str = "user") -> _CheckState:
        with _convert_check_errors():
            prompt = self._backend.encode_prompt(messages, self.probe.manifest.max_tokens)
            screen_verdict = self.screen.check(messages, role=role) if self.screen else None
            if screen_verdict is not None and screen_verdict.blocked:
                return _CheckState(verdict=replace(screen_verdict, model_version=self.model_version))
            return _CheckState(prompt, extract_untrusted_parts(messages, role), screen_verdict, messages=messages)

    def _try_screen_input(self, messages: GuardInput, role: str) -> _CheckState:
        try:
            return self._screen_input(messages, role)
        except CheckError as error:
            return _CheckState(verdict=Verdict.from_error(str(error), self.model_version))

    def _plan_batches(self, states: Sequence[_CheckState], max_new_tokens: int) -> Iterator[list[int]]:
        prompts = {index: state.prompt for index, state in enumerate(states) if state.prompt}
        return self._backend.plan_batches(prompts, max_new_tokens)

    def _run_probe(self, states: Sequence[_CheckState]) -> None:
        with _convert_check_errors():
            self._assign_verdicts(states, self._backend.extract_activations(_get_prompts(states), self._pooling))

    def _assign_verdicts(self, states: Sequence[_CheckState], pooled_rows: Sequence[Floats]) -> None:
        for state, prompt, pooled in zip(states, _get_prompts(states), pooled_rows, strict=True):
            logits = self.probe.compute_logits(pooled) - (self.probe.manifest.fused_margin if self.screen else 0)
            if not np.isfinite(logits).all():
                state.verdict = Verdict.from_error(_NOT_FINITE_MESSAGE, self.model_version)
                continue
            spans = self._pooling.compute_spans(prompt)
            verdict = build_probe_verdict(logits, spans, prompt, state.parts, self.model_version)
            state.verdict = verdict if state.screen_verdict is None else fuse_verdicts(state.screen_verdict, verdict)

    def _generate_replies(
        self, states: Sequence[_CheckState], config: GenerationConfig, channel: StreamChannel[Verdict] | None = None
    ) -> list[Reply[Verdict]]:
        pending_states = [state for state in states if state.prompt]
        if self.screen and self._checks_replies and self.screen.default_policy.reply_checks:
            for state in pending_states:
                checker = self.screen.create_reply_checker(state.messages)
                state.reply_filter = GenerationFilter(checker, self.refusal, channel.send_text if channel else None)
        model_replies = iter(self._generate_allowed_replies(pending_states, config, channel) if pending_states else ())
        replies: list[Reply[Verdict]] = []
        for state in states:
            if not (verdict := self._publish_verdict(state)).blocked:
                reply = replace(cast(Reply[Verdict], next(model_replies)), verdict=verdict)
                replies.append(self._filter_reply(reply, state.reply_filter) if state.reply_filter else reply)
                continue
            token_count = len(state.prompt.ids) if state.prompt else 0
            replies.append(
                Reply(text=self.refusal, verdict=verdict, finish_reason="blocked", prompt_tokens=token_count)
            )
            if channel:
                channel.send_verdict(verdict)
                channel.send_text(self.refusal)
        return replies

    def _filter_reply(self, reply: Reply[Verdict], reply_filter: GenerationFilter) -> Reply[Verdict]:
        reply = reply_filter.finish_reply(reply)
        if reply.reply_verdict is not None and reply.reply_verdict.action is not Action.ALLOW:
            notify_listener(reply.reply_verdict, self._on_verdict)
        return reply

    def _generate_allowed_replies(
        self, states: Sequence[_CheckState], config: GenerationConfig, channel: StreamChannel[Verdict] | None
    ) -> list[Reply[None]]:
        """Assign each state its verdict during prefill, and return the replies to the prompts that are not blocked."""
        stream_filter = states[0].reply_filter if channel else None

        def is_batch_allowed(pooled_rows: list[Floats]) -> bool:
            with _convert_check_errors():
                self._assign_verdicts(states, pooled_rows)
            if any(state.get_verdict().blocked for state in states):
                return False
            if channel:
                channel.send_verdict(states[0].get_verdict())
            return True

        def should_continue() -> bool:
            states[0].get_verdict()  # raises if the prefill check never ran, before any text is released
            return not (channel and channel.cancelled.is_set()) and not (stream_filter and stream_filter.is_stopped)

        replies = self._backend.generate_text(
            _get_prompts(states),
            config,
            prefill_check=PrefillCheck(self._pooling, is_batch_allowed),
            on_text=stream_filter.append_text if stream_filter else channel.send_text if channel else None,
            should_continue=should_continue,
        )
        # A row cannot be removed from a batch during a forward pass, so the allowed rows of an aborted batch restart.
        if not replies and (allowed_states := [state for state in states if not state.get_verdict().blocked]):
            return self._backend.generate_text(_get_prompts(allowed_states), config)
        return replies

    def _publish_verdict(self, state: _CheckState) -> Verdict:
        return notify_listener(state.get_verdict(), self._on_verdict)


def _load_probe(probe: Probe | str | os.PathLike[str] | None) -> Probe | None:
    return probe if isinstance(probe, Probe | None) else Probe.load(probe)


def _get_prompts(states: Sequence[_CheckState]) -> list[TokenizedPrompt]:
    return [state.prompt for state in states if state.prompt]


def _raise_on_error(verdict: Verdict) -> None:
    if verdict.error:
        raise CheckError(verdict.error)


@contextmanager
def _convert_check_errors() -> Iterator[None]:
    """Convert an unexpected exception to a `CheckError` without its message, which may contain prompt text."""
    try:
        yield
    except PromptweirError:
        raise
    except Exception as error:
        raise CheckError(f"The check failed with {type(error).__name__}.") from error
