import json
import subprocess
import sys
from pathlib import Path

import pytest

from promptweir.core.errors import MissingExtraError
from promptweir.probe import GuardedModel


def test_importing_guarded_model_loads_no_inference_library():
    script = (
        "import sys, promptweir.cli; from promptweir.probe import ChatModel, GuardedModel, Probe; "
        "print(sorted({'torch', 'transformers', 'sklearn', 'jinja2'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_guarded_model_runs_on_a_backend_without_torch():
    output = subprocess.check_output([sys.executable, Path(__file__).with_name("numpy_backend.py")])
    assert json.loads(output) == {
        "blocked": [False, True],
        "replies": ["Yes.", "No."],
        "streams": [["Yes."], ["No."]],
        "unguarded": "Yes.",
        "libraries": [],
    }


def test_loading_without_torch_reports_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(MissingExtraError, match=r"torch.*\[probe\]"):
        GuardedModel.from_pretrained("any-model")
