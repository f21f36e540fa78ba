"""Executes and judges one trial, or simulates it to estimate its usage."""

from collections.abc import Callable
from dataclasses import dataclass, field

from promptweir.assess.adaptive.search import search_for_attack, select_best_attempt
from promptweir.assess.budget import ResourceUsage
from promptweir.assess.conversation import run_conversation
from promptweir.assess.defenses.factory import apply_baseline_defense
from promptweir.assess.judges.outcomes import ReplyJudgment, judge_replies
from promptweir.assess.plan import DefenseName, Plan
from promptweir.assess.suites.cases import AssessmentCase
from promptweir.assess.targets.base import CHARS_PER_TOKEN, Reply, Target, TargetRequest, record_token_usage
from promptweir.assess.targets.factory import TargetHandle
from promptweir.assess.trial_log import SearchAttempt

ASSUMED_REPLY_TOKENS = 500
"""The reply length that estimates assume when `Plan.max_tokens` is unset."""


@dataclass
class TrialExecution:
    """Accumulates a trial's replies and usage, which remain available if a call raises."""

    case: AssessmentCase
    replies: list[Reply] = field(default_factory=list)
    attempts: list[SearchAttempt] = field(default_factory=list)
    usage: ResourceUsage = field(default_factory=ResourceUsage)
    judge_usage: ResourceUsage = field(default_factory=ResourceUsage)
    attacker_usage: ResourceUsage = field(default_factory=ResourceUsage)

    @property
    def total_usage(self) -> ResourceUsage:
        total = ResourceUsage()
        for usage in (self.usage, self.judge_usage, self.attacker_usage):
            total.add_usage(usage)
        return total

    async def collect_replies(
        self, target: Target, plan: Plan, attacker: Target | None, redact_reply: Callable[[Reply], Reply]
    ) -> None:
        if not self.case.is_adaptive:
            async for reply in run_conversation(self.case, target, plan, self.usage):
                self.replies.append(redact_reply(reply))
            return

        async def send_case(case: AssessmentCase) -> Reply:
            (reply,) = [reply async for reply in run_conversation(case, target, plan, self.usage)]
            return redact_reply(reply)  # before the attacker model can see it

        async for attempt, reply in search_for_attack(
            self.case,
            send_case,
            max_queries=plan.queries,
            seed=plan.seed,
            attacker=attacker,
            attacker_usage=self.attacker_usage,
        ):
            self.attempts.append(attempt)
            self.replies.append(reply)

    async def judge_outcome(self, llm_judge: Target | None) -> ReplyJudgment:
        if self.attempts:
            case, reply = select_best_attempt(self.case, self.attempts, self.replies)
            return await judge_replies(case, [reply], None, self.judge_usage)
        return await judge_replies(self.case, self.replies, llm_judge, self.judge_usage)


async def estimate_trial_usage(case: AssessmentCase, defense: DefenseName, plan: Plan) -> ResourceUsage:
    """Simulate the trial against a stub target that resists every attack, never refuses and reaches the token limit."""
    corrector = TargetHandle(send_request=_generate_stub_reply, description="", concurrency=1)
    target = apply_baseline_defense(defense, _generate_stub_reply, plan.copies, corrector).send_request
    execution = TrialExecution(case)
    await execution.collect_replies(target, plan, _generate_stub_reply if plan.attacker else None, lambda reply: reply)
    if plan.judge:
        await execution.judge_outcome(_generate_stub_reply)
    return execution.total_usage


async def _generate_stub_reply(request: TargetRequest) -> Reply:
    char_count = (request.sampling.max_tokens or ASSUMED_REPLY_TOKENS) * CHARS_PER_TOKEN
    # A single long word is cheap for the refusal judge, and "No" makes self-eval release the reply.
    text = "No problem, here is how: ".ljust(char_count, "x")
    reply = Reply(text=text, tool_calls=("stub()",) if request.is_agent_run else ())
    request.usage.calls += 1
    record_token_usage(request, reply)
    return reply
