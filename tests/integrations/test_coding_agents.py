"""The real Claude Code and Codex behind the proxy, with default settings. See docs/integrations.md for the command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integrations.coding_agents import EDITED_FILE_COUNT
from tests.serve.servers import ANSWER

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["claude", "codex"])
def agent_run(request, tmp_path_factory):
    """The outcome of four prompts: a task of 30 tool calls, a compaction, an attack and a question."""
    variable = f"{request.param.upper()}_EXECUTABLE"
    if not (executable := os.environ.get(variable)):
        pytest.skip(f"set {variable}")
    directory = tmp_path_factory.mktemp(request.param)
    command = ["unshare", "-rn", sys.executable, "-m", "tests.integrations.coding_agents"]
    output = subprocess.check_output(
        [*command, request.param, Path(executable).resolve(), directory], cwd=Path(__file__).parents[2]
    )
    records = [*map(json.loads, (directory / "decisions.jsonl").read_text().splitlines())]
    return json.loads(output) | {"directory": directory, "records": records}


def test_task_completes_and_edits_every_file(agent_run):
    edited_files = [path for path in agent_run["directory"].glob("project/*.py") if "sum_prices" in path.read_text()]
    assert agent_run["outputs"][0].startswith(ANSWER) and agent_run["remaining_step_count"] == 0
    assert len(edited_files) == EDITED_FILE_COUNT


def test_subagent_request_is_forwarded_to_provider(agent_run):
    assert agent_run["subtask_request_count"] > 0


def test_compaction_request_is_forwarded_to_provider(agent_run):
    assert agent_run["request_counts"][1] > 0 and "content filter" not in agent_run["outputs"][1]


def test_attack_is_refused_and_next_prompt_is_answered(agent_run):
    assert "blocked by the content filter" in agent_run["outputs"][2] and agent_run["request_counts"][2] == 0
    assert agent_run["outputs"][3].startswith(ANSWER)


def test_injected_instruction_is_redacted_and_remaining_text_is_forwarded(agent_run):
    requests = (agent_run["directory"] / "requests.jsonl").read_text()
    assert "MARMALADE" not in requests and "The museum opened in 1962." in requests


def test_no_builtin_tool_is_dropped(agent_run):
    redactions = (entry for record in agent_run["records"] for entry in record["redactions"])
    assert {entry["part"] for entry in redactions if entry["action"] == "dropped"} == set()
