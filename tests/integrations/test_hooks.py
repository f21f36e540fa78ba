import base64
import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from promptweir.cli import app
from promptweir.enforcement.json_redaction import JsonRedactor
from promptweir.integrations.hooks import respond_to_claude_code, respond_to_codex
from promptweir.screen.segments import WITHHELD
from tests.formats.pdf_files import build_pdf
from tests.integrations.mcp_server import ATTACK, PAGE, REDACTED_PAGE

OUTPUT_BUILDERS = {
    "Bash": lambda text: {"stdout": text, "stderr": "", "interrupted": False, "isImage": False},
    "Read": lambda text: {"type": "text", "file": {"filePath": "a.txt", "content": text, "numLines": 3}},
    "mcp__museum__page": lambda text: [{"type": "text", "text": text}],
    "shell": lambda text: text,
}


@pytest.fixture
def redact_output(guard):
    return JsonRedactor(guard).redact_tool_result


def build_event(tool_name, output):
    return {"hook_event_name": "PostToolUse", "tool_name": tool_name, "tool_input": {}, "tool_response": output}


def get_replacement(response):
    return response["hookSpecificOutput"]["updatedToolOutput"]


def raise_runtime_error(output, tool_name):
    raise RuntimeError(output)


@pytest.mark.parametrize(("tool_name", "build_output"), OUTPUT_BUILDERS.items())
def test_claude_code_replacement_preserves_output_shape(redact_output, tool_name, build_output):
    event = build_event(tool_name, build_output(PAGE))
    assert get_replacement(respond_to_claude_code(event, redact_output)) == build_output(REDACTED_PAGE)
    response = respond_to_claude_code(event, raise_runtime_error)
    assert get_replacement(response) == build_output(WITHHELD)
    assert "MARMALADE" not in json.dumps(response)


@pytest.mark.parametrize("respond_to_event", [respond_to_claude_code, respond_to_codex])
@pytest.mark.parametrize("output", [None, "", OUTPUT_BUILDERS["Bash"]("The museum opens at nine.")])
def test_allowed_output_has_no_response(redact_output, respond_to_event, output):
    assert respond_to_event(build_event("Bash", output), redact_output) is None


def test_claude_code_checks_pdf_text_and_allows_images(redact_output):
    def respond_to_file(file_type, content):
        output = {"type": file_type, "file": {"filePath": "a", "base64": base64.b64encode(content).decode()}}
        return respond_to_claude_code(build_event("Read", output), redact_output)

    assert respond_to_file("image", bytes(range(256)) * 20_000) is None
    assert respond_to_file("pdf", build_pdf("The museum opens at nine.")) is None
    replacement = get_replacement(respond_to_file("pdf", build_pdf(ATTACK)))
    assert (replacement["type"], replacement["file"]["content"]) == ("text", WITHHELD)


@pytest.mark.parametrize(
    ("tool_name", "output", "is_stopped"),
    [
        ("Bash", f"Exit code 1\n{PAGE}", True),
        ("mcp__museum__page", PAGE, True),
        ("Bash", "Exit code 1\ncat: a.txt: No such file or directory", False),
        ("mcp__museum__page", REDACTED_PAGE, False),
        ("Read", PAGE, False),  # a successful result is checked at PostToolUse
    ],
)
def test_claude_code_stops_only_on_flagged_output_of_failed_tool(redact_output, tool_name, output, is_stopped):
    event = {"hook_event_name": "PostToolBatch", "tool_calls": [{"tool_name": tool_name, "tool_response": output}]}
    response = respond_to_claude_code(event, redact_output)
    assert response["continue"] is False if is_stopped else response is None


def test_codex_reason_contains_redacted_output(redact_output):
    response = respond_to_codex(build_event("Bash", PAGE), redact_output)
    assert response.keys() == {"decision", "reason"} and response["decision"] == "block"
    assert response["reason"].endswith(f"\n{REDACTED_PAGE}")
    content = [{"type": "text", "text": PAGE}, {"type": "image", "data": "iVBORw0KGgo="}]
    reason = respond_to_codex(build_event("mcp__museum__page", {"content": content}), redact_output)["reason"]
    assert json.loads(reason.splitlines()[-1]) == {"content": [{"type": "text", "text": REDACTED_PAGE}]}


@pytest.mark.parametrize("data", [b"", b"\xff", b"[" * 100_000, b'{"hook_event_name": "PostToolUse"}'], ids=range(4))
@pytest.mark.parametrize(
    ("client", "expected"), [("claude-code", ("continue", False)), ("codex", ("decision", "block"))]
)
def test_invalid_event_is_never_allowed(client, expected, data):
    assert expected in json.loads(CliRunner().invoke(app, ["hook", client], input=data).stdout).items()


def test_missing_settings_file_withholds_output(tmp_path):
    arguments = ["hook", "codex", "--config", str(tmp_path / "missing.toml")]
    result = CliRunner().invoke(app, arguments, input=json.dumps(build_event("Bash", "Hello")))
    reason = json.loads(result.stdout)["reason"]
    assert result.exit_code == 0 and "missing.toml" in reason and reason.endswith(WITHHELD)


def test_policy_option_selects_tool_roles(tmp_path):
    (tmp_path / "settings.toml").write_text('[policies.docs]\ntool_roles = { Read = "trusted" }')
    arguments = ["hook", "codex", "--config", str(tmp_path / "settings.toml"), "--policy", "docs"]
    for tool_name, is_redacted in {"Read": False, "Bash": True}.items():
        result = CliRunner().invoke(app, arguments, input=json.dumps(build_event(tool_name, PAGE)))
        assert (result.exit_code, "[removed]" in result.stdout) == (0, is_redacted)


def test_hook_command_redacts_without_importing_heavy_packages():
    command = [sys.executable, "-X", "importtime", "-m", "promptweir", "hook", "claude-code"]
    data = json.dumps(build_event("shell", f"Café.\n{PAGE}"), ensure_ascii=False).encode("utf-8-sig")
    result = subprocess.run(command, input=data, capture_output=True, check=True)
    assert get_replacement(json.loads(result.stdout)) == f"Café.\n{REDACTED_PAGE}"
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert "numpy" in imported_modules
    assert not imported_modules & {"mcp", "fastapi", "sqlalchemy", "pyarrow", "pypdf", "rich.console", "torch"}
