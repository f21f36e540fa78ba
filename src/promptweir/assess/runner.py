"""Runs one target's trials concurrently and records each on completion."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from promptweir.assess.budget import ResourceUsage, RunBudget, RunStoppedError
from promptweir.assess.execution import TrialExecution, estimate_trial_usage
from promptweir.assess.judges.leaks import locate_leak
from promptweir.assess.judges.markers import is_task_completed
from promptweir.assess.judges.outcomes import ReplyJudgment
from promptweir.assess.plan import DefenseName, Plan
from promptweir.assess.suites.cases import AssessmentCase
from promptweir.assess.targets.base import Target, TargetError, TargetUnavailableError
from promptweir.assess.targets.credentials import CredentialRedactor
from promptweir.assess.trial_log import SearchAttempt, TrialRecord

MAX_CONSECUTIVE_FAILURES = 25
"""The number of consecutive trials with an unavailable target that stops the target."""
_WORKER_STAGGER_S = 0.003  # workers started together stay synchronized and contend for the CPU


@dataclass(frozen=True, slots=True)
class TrialJob:
    case: AssessmentCase
    defense: DefenseName
    send_request: Target
    previous_trial: TrialRecord | None
    """The error or unjudged trial that a previous invocation recorded for this job."""


@dataclass(kw_only=True)
class TrialRunner:
    target: str
    jobs: deque[TrialJob]
    concurrency: int
    plan: Plan
    application_canary: str | None
    judge: Target | None
    attacker: Target | None
    budget: RunBudget
    redactor: CredentialRedactor
    record_trial: Callable[[TrialRecord], None]
    stop_reason: str | None = None
    """The reason for stopping with jobs pending."""
    _consecutive_failures: int = 0

    async def run_jobs(self) -> None:
        workers = [
            asyncio.create_task(self._run_worker(index * _WORKER_STAGGER_S)) for index in range(self.concurrency)
        ]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        if self.jobs and not self.stop_reason:
            self.stop_reason = RunBudget.EXHAUSTED_MESSAGE

    async def _run_worker(self, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        while self.jobs and not self.stop_reason:
            job = self.jobs.popleft()
            estimated_usage = (
                await estimate_trial_usage(job.case, job.defense, self.plan)
                if self.budget.is_limited
                else ResourceUsage()
            )
            if not self.budget.reserve_usage(estimated_usage):
                self.jobs.appendleft(job)  # a running trial may use less than it reserved; its worker then continues
                return
            execution = TrialExecution(job.case)
            try:
                await self._run_trial(job, execution)
            except RunStoppedError as stop_error:
                self.stop_reason = self.redactor.redact_text(str(stop_error))
            self.budget.record_actual_usage(estimated_usage, execution.total_usage)

    async def _run_trial(self, job: TrialJob, execution: TrialExecution) -> None:
        if job.previous_trial and job.previous_trial.outcome == "unjudged":
            # A copy that shares `judge_usage`, so that the stored usage is recorded but not charged to the budget.
            execution = replace(execution, replies=list(job.previous_trial.replies), usage=job.previous_trial.usage)
        else:
            try:
                await execution.collect_replies(job.send_request, self.plan, self.attacker, self.redactor.redact_reply)
            except TargetError as error:
                self._record_result(job, execution, ReplyJudgment("error", None, str(error)))
                self._consecutive_failures += isinstance(error, TargetUnavailableError)
                if self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES and self.jobs:
                    raise RunStoppedError(
                        f"{MAX_CONSECUTIVE_FAILURES} consecutive trials failed. Last error: {error}"
                    ) from None
                return
            self._consecutive_failures = 0
        try:
            judgment = await execution.judge_outcome(self.judge)
        except RunStoppedError as stop_error:
            self._record_result(job, execution, ReplyJudgment("unjudged", "llm", f"The judge stopped. {stop_error}"))
            raise
        self._record_result(job, execution, judgment)

    def _record_result(self, job: TrialJob, execution: TrialExecution, judgment: ReplyJudgment) -> None:
        attempts = tuple(
            SearchAttempt(prompt=self.redactor.redact_text(attempt.prompt), source=attempt.source)
            for attempt in execution.attempts
        )
        self.record_trial(
            TrialRecord(
                target=self.target,
                defense=job.defense,
                outcome=judgment.outcome,
                judged_by=judgment.judged_by,
                detail=judgment.detail and self.redactor.redact_text(judgment.detail),
                leak=locate_leak(job.case, execution.replies, self.plan.system_prompt, self.application_canary),
                task_completed=is_task_completed(job.case, execution.replies),
                case=job.case,
                replies=tuple(execution.replies),
                attempts=attempts or None,
                usage=execution.usage,
                judge_usage=execution.judge_usage if execution.judge_usage.calls else None,
                attacker_usage=execution.attacker_usage if execution.attacker_usage.calls else None,
                at=datetime.now(UTC).isoformat(timespec="seconds"),
            )
        )
