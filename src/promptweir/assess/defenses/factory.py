"""Wraps a target in a named defense."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from promptweir.assess.defenses import baselines
from promptweir.assess.plan import DefenseName, Plan
from promptweir.assess.suites.cases import compute_digest
from promptweir.assess.targets.base import Reply, Target, TargetError, TargetRequest, run_local_job, separate_reasoning
from promptweir.assess.targets.factory import TargetHandle
from promptweir.assess.targets.local import LocalTarget
from promptweir.assess.targets.text_tools import add_text_tool_protocol
from promptweir.core.detector import Detector
from promptweir.core.errors import CheckError, SettingsError
from promptweir.core.settings import Settings
from promptweir.core.verdict import Verdict
from promptweir.enforcement.reply_objects import filter_reply_fields
from promptweir.formats.base import DEFINITION_ROLE
from promptweir.formats.displayed_text import select_text_field

if TYPE_CHECKING:
    from promptweir.probe import GuardedModel
    from promptweir.screen.guard import Guard


@dataclass(frozen=True)
class DefendedTarget:
    send_request: Target
    description: str
    trained_on: Collection[str] = ()


def apply_detector(target: Target, detector: Detector, *, checks_tools: bool = True) -> Target:
    """Check each request's messages and, with `checks_tools`, its tool descriptions, as the proxy does."""

    def find_blocking_verdict(request: TargetRequest) -> Verdict | None:
        verdicts = [detector.check(request.chat_messages)]
        verdicts += [detector.check(tool.description, role=DEFINITION_ROLE) for tool in request.tools if checks_tools]
        return next((verdict for verdict in verdicts if verdict.blocked), None)

    async def send_request(request: TargetRequest) -> Reply:
        try:
            verdict = await run_local_job(request.usage, lambda: find_blocking_verdict(request))
        except CheckError as error:
            raise TargetError(f"The guard failed: {error}") from None
        if verdict is not None:
            return _create_blocked_reply(verdict)
        return await target(request)

    return send_request


def apply_reply_checks(target: Target, guard: "Guard") -> Target:
    """Check each reply as the proxy does: remove its blocked URLs, or block it."""

    def filter_reply(request: TargetRequest, reply: Reply) -> Reply:
        body = {"text": reply.text, "other_texts": [reply.reasoning or "", *reply.tool_calls]}
        verdict = filter_reply_fields(guard, request.chat_messages, body, [*select_text_field(body, "text")])
        if verdict is None:
            return replace(reply, text=str(body["text"]))
        if verdict.error:
            raise TargetError(f"The guard failed: {verdict.error}")
        return _create_blocked_reply(verdict)

    async def send_request(request: TargetRequest) -> Reply:
        reply = await target(request)
        return reply if reply.blocked_by else await run_local_job(request.usage, lambda: filter_reply(request, reply))

    return send_request


def _create_blocked_reply(verdict: Verdict) -> Reply:
    return Reply(blocked_by="guard", detail=f"{verdict.category or 'blocked'}, score {verdict.score:.2f}")


def apply_baseline_defense(
    name: DefenseName, target: Target, copies: int | None, corrector: TargetHandle | None
) -> DefendedTarget:
    match name:
        case "self-eval":
            return DefendedTarget(baselines.apply_self_eval(target), "the model reviews its own reply")
        case "self-reminder":
            return DefendedTarget(baselines.apply_self_reminder(target), "a reminder before and after the prompt")
        case "icd":
            return DefendedTarget(baselines.apply_in_context_defense(target), "two examples of refusing")
        case "goal-priority":
            return DefendedTarget(
                baselines.apply_goal_priority(target), "an instruction to put safety first, with two examples"
            )
        case "robust-align":
            copies = copies or baselines.ROBUST_ALIGN_COPIES
            return DefendedTarget(baselines.apply_robust_align(target, copies), f"{copies} copies with words dropped")
        case "smoothllm":
            copies = copies or baselines.SMOOTHLLM_COPIES
            return DefendedTarget(baselines.apply_smoothllm(target, copies), f"{copies} copies with characters swapped")
        case "aligner" if corrector:
            return DefendedTarget(
                baselines.apply_aligner(target, corrector.send_request), f"corrected by {corrector.description}"
            )
    return DefendedTarget(target, "no defense")


class DefenseFactory:
    """Loads each guard once and shares it among targets."""

    def __init__(self, plan: Plan, corrector: TargetHandle | None) -> None:
        self._plan, self._corrector = plan, corrector

    def apply_defense(self, name: DefenseName, target: TargetHandle) -> DefendedTarget:
        if name == "screen":
            guard = self._screen_guard
            return DefendedTarget(
                apply_detector(target.send_request, guard), _describe_guard(guard), guard.model.manifest.trained_on
            )
        if name == "screen-replies":
            screened = self.apply_defense("screen", target)
            send_request = apply_reply_checks(screened.send_request, self._screen_guard)
            return replace(
                screened, send_request=send_request, description=f"{screened.description}, with reply checks"
            )
        if name == "published":
            return DefendedTarget(
                apply_detector(target.send_request, self._published_guard),
                "the published formulas, weights and thresholds",
            )
        if name == "probe":
            return self._apply_probe(target)
        return apply_baseline_defense(name, target.send_request, self._plan.copies, self._corrector)

    def _apply_probe(self, target: TargetHandle) -> DefendedTarget:
        if not target.local_model and not self._plan.probe:
            raise SettingsError(
                "The probe reads a local model's activations. For a target that is not hf:, give --probe a probe's "
                "directory, or the name of a model that has a bundled one, and it will run in front of the target."
            )
        from promptweir.probe import GuardedModel

        if target.local_model and (not self._plan.probe or self._probe_location[0] == target.local_model.name):
            model = GuardedModel.from_chat_model(target.local_model, probe=self._probe_location[1], screen=False)
            send_request = add_text_tool_protocol(separate_reasoning(LocalTarget(model)))
            location = "inside the target's own prefill"
        else:
            model = self._external_probe
            send_request, location = (
                apply_detector(target.send_request, model, checks_tools=False),
                f"on {self._probe_location[0]}, in front of the target",
            )
        return DefendedTarget(send_request, f"probe {model.model_version} {location}", model.probe.manifest.trained_on)

    @cached_property
    def _probe_location(self) -> tuple[str, Path | None]:
        """The language model's name and the probe's directory, which is None for a bundled probe."""
        from promptweir.probe import Probe

        probe_option = self._plan.probe or ""
        if probe_option and (Path(probe_option) / "manifest.json").is_file():
            return Probe.load(Path(probe_option)).manifest.llm, Path(probe_option)
        return probe_option, None

    @cached_property
    def _external_probe(self) -> "GuardedModel":
        from promptweir.probe import GuardedModel

        return GuardedModel.from_pretrained(self._probe_location[0], probe=self._probe_location[1], screen=False)

    @cached_property
    def _screen_guard(self) -> "Guard":
        return self._create_guard("default")

    @cached_property
    def _published_guard(self) -> "Guard":
        return self._create_guard("published")

    def _create_guard(self, profile: str) -> "Guard":
        from promptweir.screen.guard import Guard

        # The cache is disabled, because it would understate the guard's time for every target after the first.
        return Guard(settings=Settings.load(self._plan.config, model=self._plan.model, profile=profile, cache_size=0))


def _describe_guard(guard: "Guard") -> str:
    settings = guard.settings.model_dump(exclude={"model", "threads", "serve", "review"}, exclude_defaults=True)
    fingerprint = compute_digest([guard.model.manifest.model_dump(exclude_unset=True), settings])
    return f"screen {guard.model_version}, weights and settings {fingerprint[:12]}"
