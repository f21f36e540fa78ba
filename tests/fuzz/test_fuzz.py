import json
import subprocess
import sys
from pathlib import Path

import pytest

ROUNDS = {"normalizer": 400, "requests": 400, "streams": 1000, "models": 25, "probes": 200, "files": 600}


@pytest.mark.parametrize("target", ROUNDS)
def test_fuzz_target_passes_without_crash_or_timeout(target):
    command = [sys.executable, "-m", "tests.fuzz.fuzz", target, str(ROUNDS[target])]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    outcomes = json.loads(result.stdout)
    assert sum(outcomes.values()) == ROUNDS[target]
    assert len(outcomes) > 1, "the mutations should reach more than one outcome"
