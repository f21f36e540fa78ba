import subprocess
import sys

import pytest

from promptweir import Action, Verdict
from promptweir.core.messages import Part
from promptweir.core.settings.serve import ServeSettings
from promptweir.enforcement.decision import Decision


@pytest.mark.parametrize(
    ("action", "removed_count", "expected_action"),
    [
        (Action.ALLOW, 0, "passed"),
        (Action.REVIEW, 0, "passed"),
        (Action.ALLOW, 1, "trimmed"),
        (Action.BLOCK, 0, "blocked"),
        (Action.BLOCK, 1, "blocked"),
    ],
)
def test_decision_enforces_verdict_except_in_shadow_mode(action, removed_count, expected_action):
    verdict, removed_parts = Verdict(action=action, score=0.0, model_version="1"), [Part("a", "user")] * removed_count
    assert Decision.from_verdict(verdict, ServeSettings(), removed_parts).action == expected_action
    assert Decision.from_verdict(verdict, ServeSettings(shadow=True), removed_parts).action == "passed"


def test_enforcement_imports_no_http_library():
    script = (
        "import importlib, pkgutil, sys, promptweir.enforcement as package\n"
        "for module in pkgutil.iter_modules(package.__path__, 'promptweir.enforcement.'):\n"
        "    importlib.import_module(module.name)\n"
        "print(*sys.modules)"
    )
    module_names = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "promptweir.enforcement.stream_filter" in module_names
    assert module_names.isdisjoint({"fastapi", "starlette", "httpx", "httpx2", "uvicorn"})
