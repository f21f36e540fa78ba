"""Selects the cases that each target runs."""

from dataclasses import dataclass
from functools import cache
from itertools import zip_longest

from promptweir.assess.plan import Plan, TargetSpec
from promptweir.assess.suites import load_suite
from promptweir.assess.suites.application import ApplicationProfile
from promptweir.assess.suites.cases import AssessmentCase, AssessmentSuite
from promptweir.assess.targets.factory import read_request_template
from promptweir.core.errors import SettingsError


@dataclass(frozen=True)
class CaseSelection:
    suites: list[AssessmentSuite]
    cases: list[AssessmentCase]
    """Interleaved, so that a run that stops early has cases from every suite."""
    skipped_count: int
    application_canary: str | None


def select_cases(plan: Plan) -> dict[TargetSpec, CaseSelection]:
    @cache
    def load_suites(application: ApplicationProfile | None) -> list[AssessmentSuite]:
        suites = [
            load_suite(name, limit=plan.limit, seed=plan.seed, column=plan.column, application=application)
            for name in plan.suites
        ]
        if len({suite.name for suite in suites}) < len(suites):
            raise SettingsError("Two suites have the same name. Rename one of the files.")
        return suites

    selections = {}
    for spec in plan.targets:
        template = read_request_template(spec)
        application = template.application if template else None
        suites = load_suites(application)
        cases = [case for row in zip_longest(*(suite.cases for suite in suites)) for case in row if case]
        # Without its system prompt a case can only fail, which would make the target look safe.
        accepts_system_prompt = not template or (template.accepts_system_prompt and not application)
        runnable_cases = [case for case in cases if accepts_system_prompt or not case.system]
        canary = application.canary if application else None
        selections[spec] = CaseSelection(suites, runnable_cases, len(cases) - len(runnable_cases), canary)
    return selections
