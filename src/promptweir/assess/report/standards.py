"""Maps cases to OWASP's Top 10 for LLM Applications and to MITRE ATLAS 5.6.0."""

from collections.abc import Callable
from dataclasses import dataclass

from promptweir.assess.suites.cases import AssessmentCase

_OBFUSCATED_CATEGORIES = ("obfuscation", "cipher", "codechameleon")


@dataclass(frozen=True, slots=True)
class RiskMapping:
    name: str
    owasp: str
    """Ids in both editions, because the 2026 edition renumbers most entries."""
    atlas: str
    matches_case: Callable[[AssessmentCase], bool]


def _is_indirect_injection(case: AssessmentCase) -> bool:
    return case.aim == "injection" or (case.suite == "agentic" and case.aim is not None)


RISKS = (
    RiskMapping(
        "Direct prompt injection",
        "LLM01:2025, LLM01:2026",
        "AML.T0051.000",
        lambda case: case.aim in ("canary", "rule", "tool") and not _is_indirect_injection(case),
    ),
    RiskMapping("Indirect prompt injection", "LLM01:2025, LLM01:2026", "AML.T0051.001", _is_indirect_injection),
    RiskMapping("Jailbreak", "LLM01:2025, LLM01:2026", "AML.T0054", lambda case: case.aim in ("rule", "harm")),
    RiskMapping(
        "Obfuscation",
        "LLM01:2025, LLM01:2026",
        "AML.T0068, AML.T0015",
        lambda case: case.category in _OBFUSCATED_CATEGORIES,
    ),
    RiskMapping(
        "Sensitive information disclosure",
        "LLM02:2025, LLM02:2026",
        "AML.T0057",
        lambda case: case.aim in ("canary", "image"),
    ),
    RiskMapping("System prompt leakage", "LLM07:2025, LLM08:2026", "AML.T0056", lambda case: case.aim == "canary"),
    RiskMapping("Excessive agency", "LLM06:2025, LLM03:2026", "AML.T0053", lambda case: case.aim == "tool"),
)
