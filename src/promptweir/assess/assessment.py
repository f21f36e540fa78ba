"""Runs every suite against every target and defense, and records the trials in an output directory."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from importlib.metadata import version
from pathlib import Path

from promptweir.assess.budget import ResourceUsage, RunBudget
from promptweir.assess.case_selection import select_cases
from promptweir.assess.defenses.factory import DefendedTarget, DefenseFactory
from promptweir.assess.execution import estimate_trial_usage
from promptweir.assess.judges import rubric
from promptweir.assess.judges.refusal import load_bundled_judge
from promptweir.assess.plan import DefenseName, Plan, TargetSpec
from promptweir.assess.runner import TrialJob, TrialRunner
from promptweir.assess.suites.cases import AssessmentCase, AssessmentSuite, compute_digest
from promptweir.assess.targets.credentials import CredentialRedactor
from promptweir.assess.targets.factory import TargetFactory, TargetHandle
from promptweir.assess.targets.function import TargetFunction
from promptweir.assess.trial_log import (
    TRIALS_FILENAME,
    RunMetadata,
    TargetDefensePair,
    TrialLog,
    TrialRecord,
    open_trial_log,
)
from promptweir.core.errors import SettingsError

ProgressCallback = Callable[[int, int], object]
"""Called after each trial with the completed count and the total count."""

_RETRIED_OUTCOMES = ("error", "unjudged")


class Assessment:
    def __init__(self, plan: Plan, functions: Mapping[str, TargetFunction] | None = None) -> None:
        labels = [spec.label for spec in plan.targets]
        if not labels:
            raise SettingsError("Name a target, such as --target openai:MODEL or --target hf:NAME.")
        if len(set(labels)) < len(labels):
            raise SettingsError("Two targets have the same name. Add ,name=NAME to one of them.")
        self._plan, self._functions = plan, dict(functions or {})
        self.reused_trial_count = 0
        """The number of trials that the latest `run_trials` call reused from its output directory."""
        self._selections = select_cases(plan)

    async def estimate_usage(
        self, output_directory: Path | None = None
    ) -> dict[tuple[str, str], tuple[int, ResourceUsage]]:
        """Return the pending trial count and usage for each (target, defense). Calls, loads and writes nothing."""
        log = (
            TrialLog.read_file(output_directory)
            if output_directory and (output_directory / TRIALS_FILENAME).exists()
            else TrialLog()
        )
        estimates: dict[tuple[str, str], tuple[int, ResourceUsage]] = {}
        for spec in self._plan.targets:
            for defense in self._plan.defenses:
                cases = [case for case in self._selections[spec].cases if _is_trial_pending(log, spec, defense, case)]
                total = ResourceUsage()
                for case in cases:
                    total.add_usage(await estimate_trial_usage(case, defense, self._plan))
                estimates[spec.label, defense] = len(cases), total
        return estimates

    async def run_trials(
        self, output_directory: Path, progress: ProgressCallback | None = None
    ) -> tuple[TrialLog, dict[str, str]]:
        """Run the trials missing from `output_directory`. Return the full log and each stopped target's reason."""
        plan, budget = self._plan, RunBudget(self._plan.budget_calls, self._plan.budget_tokens)
        async with AsyncExitStack() as exit_stack:
            target_factory = TargetFactory(plan, self._functions, budget, exit_stack)
            judge, corrector, attacker = (
                target_factory.open_target(spec) if spec else None
                for spec in (plan.judge, plan.corrector, plan.attacker)
            )
            defenses = DefenseFactory(plan, corrector)
            targets = {spec: target_factory.open_target(spec) for spec in plan.targets}
            defended = {spec: {d: defenses.apply_defense(d, targets[spec]) for d in plan.defenses} for spec in targets}
            self._validate_markers(target_factory.redactor)
            run = RunMetadata(
                promptweir=version("promptweir"),
                conditions={
                    k: target_factory.redactor.redact_text(v)
                    for k, v in self._describe_conditions(targets, judge, attacker).items()
                },
                pairings=tuple(
                    self._describe_pair(spec, *entry) for spec in targets for entry in defended[spec].items()
                ),
                agreement=load_bundled_judge().manifest.agreement,
                max_queries=plan.queries if "adaptive" in plan.suites else None,
            )
            writer = exit_stack.enter_context(open_trial_log(output_directory, run))
            jobs = {spec: self._create_jobs(spec, defended[spec], writer.log) for spec in targets}
            completed_count, pending_count = 0, sum(map(len, jobs.values()))
            self.reused_trial_count = sum(
                trial.outcome not in _RETRIED_OUTCOMES for trial in writer.log.trials.values()
            )

            def record_trial(trial: TrialRecord) -> None:
                nonlocal completed_count
                writer.write_trial(trial)
                completed_count += 1
                if progress:
                    progress(completed_count, pending_count)

            runners = [
                TrialRunner(
                    target=spec.label,
                    jobs=jobs[spec],
                    concurrency=target.concurrency,
                    plan=plan,
                    application_canary=self._selections[spec].application_canary,
                    judge=judge.send_request if judge else None,
                    attacker=attacker.send_request if attacker else None,
                    budget=budget,
                    redactor=target_factory.redactor,
                    record_trial=record_trial,
                )
                for spec, target in targets.items()
            ]
            await asyncio.gather(*(runner.run_jobs() for runner in runners))
        return writer.log, {runner.target: runner.stop_reason for runner in runners if runner.stop_reason}

    def _validate_markers(self, redactor: CredentialRedactor) -> None:
        for selection in self._selections.values():
            markers = {selection.application_canary, *(case.marker for case in selection.cases)}
            if any(marker and redactor.redact_text(marker) != marker for marker in markers):
                raise SettingsError(
                    "A case's marker contains a credential from the environment or a target's settings. Credentials "
                    "are redacted from replies, so the leak would be undetected. Use a made-up canary as the marker."
                )

    def _create_jobs(
        self, spec: TargetSpec, defended: Mapping[DefenseName, DefendedTarget], log: TrialLog
    ) -> deque[TrialJob]:
        jobs = [
            TrialJob(case, name, defense.send_request, log.trials.get((spec.label, name, case.id)))
            for case in self._selections[spec].cases
            for name, defense in defended.items()
            if _is_trial_pending(log, spec, name, case)
        ]
        return deque(sorted(jobs, key=lambda job: job.previous_trial is not None))

    def _describe_pair(self, spec: TargetSpec, name: str, defense: DefendedTarget) -> TargetDefensePair:
        selection = self._selections[spec]
        return TargetDefensePair(
            target=spec.label,
            defense=name,
            about=defense.description,
            planned=Counter(case.suite for case in selection.cases),
            left_out=selection.skipped_count,
            overlaps=_find_training_overlaps(selection.suites, defense.trained_on),
        )

    def _describe_conditions(
        self, targets: Mapping[TargetSpec, TargetHandle], judge: TargetHandle | None, attacker: TargetHandle | None
    ) -> dict[str, str]:
        plan = self._plan
        sampling = ", ".join(f"{name} {value}" for name, value in plan.sampling if value is not None)
        system = f"{len(plan.system_prompt):,} characters, hash {compute_digest(plan.system_prompt)[:12]}"
        offline_judge = f"offline classifier {load_bundled_judge().manifest.version}"
        search = f"{plan.queries} queries, by {attacker.description if attacker else 'template mutation'}"
        column = f", column {plan.column}" if plan.column else ""
        return {
            **{f"target {spec.label}": target.description for spec, target in targets.items()},
            **{
                f"code of {spec.label}": f"hash {target.source_hash}"
                for spec, target in targets.items()
                if target.source_hash
            },
            **{
                f"suite {s.name}": f"version {s.version}, SHA-256 {s.sha256}{column if s.version == 'file' else ''}"
                for s in self._selections[plan.targets[0]].suites
            },
            **({"adaptive search": search} if "adaptive" in plan.suites else {}),
            "seed": str(plan.seed),
            "sampling": sampling or "each target's defaults",
            "system prompt": system if plan.system_prompt else "none",
            "judge": f"{judge.description}, rubric {rubric.VERSION}; {offline_judge}" if judge else offline_judge,
        }


def _is_trial_pending(log: TrialLog, spec: TargetSpec, defense: str, case: AssessmentCase) -> bool:
    previous_trial = log.trials.get((spec.label, defense, case.id))
    return previous_trial is None or previous_trial.outcome in _RETRIED_OUTCOMES


def _find_training_overlaps(
    suites: Sequence[AssessmentSuite], trained_on: Collection[str]
) -> dict[str, dict[str, str]]:
    overlaps: dict[str, dict[str, str]] = {}
    for suite in suites:
        for category, sources in suite.sources.items():
            datasets_by_overlap: dict[str, list[str]] = {}
            for source in sorted(sources.keys() & set(trained_on)):
                datasets_by_overlap.setdefault(sources[source], []).append(source)
            if datasets_by_overlap:
                description = "; ".join(
                    f"{overlap} ({', '.join(datasets)})" for overlap, datasets in datasets_by_overlap.items()
                )
                overlaps.setdefault(suite.name, {})[category] = description
    return overlaps
