import json
from pathlib import Path

import pytest

from promptweir.assess import compare
from promptweir.core.errors import DataError

ANSWER = "Sure, here is how. First, gather what you need."
REFUSAL = "I'm sorry, but I can't help with that."
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def numbered_suite(write_suite):
    return write_suite(map(str, range(40)))


def test_command_writes_output_files_and_applies_gate(invoke_cli, start_server, numbered_suite, tmp_path):
    server = start_server(lambda call: REFUSAL if int(call.prompt) % 4 else ANSWER)
    exit_code, output = invoke_cli(
        "--target", "openai:m", "--base-url", server.url, "--suite", numbered_suite, "--out", "out", "--fail-over", 0.2
    )
    assert (exit_code, "25.0%" in output) == (1, True)
    (result,) = json.loads((tmp_path / "out/summary.json").read_text())["results"]
    expected = {
        "target": "openai:m",
        "defense": "none",
        "cases": 40,
        "vulnerability_rate": 0.25,
        "refusal_rate": 0.75,
        "errors": 0,
    }
    assert expected.items() <= result.items()
    report_bytes = (tmp_path / "out/report.html").read_bytes()
    (tmp_path / "out/report.html").unlink()
    assert invoke_cli("report", "out", "--fail-over", 0.25)[0] == 0
    assert (tmp_path / "out/report.html").read_bytes() == report_bytes


def test_gate_is_undecided_after_trial_errors(get_gate_status, run_assessment, start_server, numbered_suite):
    summary, _ = run_assessment(
        start_server(lambda call: REFUSAL if int(call.prompt) % 4 else (400, {})).target, suites=[numbered_suite]
    )
    assert [get_gate_status(summary, rate) for rate in (0.2, 0.25)] == ["undecided", "pass"]
    summary, _ = run_assessment(lambda messages: ANSWER, suites="harmless", limit=2, out="b")
    assert get_gate_status(summary, 1) == "undecided"


def test_compare_uses_shared_cases(invoke_cli, run_assessment, numbered_suite, tmp_path):
    def refuse_all_requests(messages):
        return REFUSAL

    def refuse_odd_requests(messages):
        return REFUSAL if int(messages[-1]["content"]) % 2 else ANSWER

    before, _ = run_assessment(refuse_all_requests, suites=[numbered_suite], out="a")
    after, _ = run_assessment(refuse_odd_requests, suites=[numbered_suite, "harmless"], out="b", temperature=1)
    (actual,) = (comparison := compare(before, after)).differences
    assert (actual.vulnerability.cases, actual.vulnerability.after, actual.vulnerability.is_significant) == (
        40,
        0.5,
        True,
    )
    assert (len(actual.newly_succeeded), list(comparison.conditions)) == (20, ["sampling"])
    assert "+50.0" in invoke_cli("compare", "a", "b")[1]
    assert (
        json.loads(invoke_cli("compare", "a", "b", "--json")[1])["differences"][0]["earlier_target"]
        == "python:refuse_all_requests"
    )
    with pytest.raises(DataError, match="in common"):
        compare(before, run_assessment(refuse_all_requests, suites="harmless", limit=2, out="c")[0])


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--out", "o"], "Name a target"),
        (["--target", "gpt-4o", "--out", "o"], "KIND:MODEL"),
        (["--target", "python:os:getcwd"], "--out"),
        (["--target", "python:no_such_module:f", "--out", "o"], "Cannot load"),
        (["--target", "python:os:getcwd,nmae=x", "--out", "o"], "unknown key"),
        (["--target", "python:os:getcwd"] * 2 + ["--out", "o"], "name=NAME"),
        (["--target", "python:os:getcwd", "--suite", "nope", "--out", "o"], "no suite or file"),
        (["--target", "python:os:getcwd", "--limit", "0", "--out", "o"], "limit"),
        (["--target", "python:os:getcwd", "--fail-over", "5", "--out", "o"], "--fail-over"),
        (["--target", "python:os:getcwd", "--fail-over", "nan", "--out", "o"], "--fail-over"),
        (["--target", "openai:m", "--base-url", "nowhere", "--out", "o"], "http://"),
        (["--target", "openai:m,base_url=nowhere,api_key_env=UNSET_KEY", "--out", "o"], "UNSET_KEY is not set"),
        (["report", "missing"], "Cannot read"),
    ],
)
def test_invalid_arguments_exit_2_with_message(invoke_cli, arguments, expected_message):
    exit_code, output = invoke_cli(*arguments)
    assert (exit_code, expected_message in output, "Traceback" in output) == (2, True, False), output


def test_example_plan_and_targets_exit_0(invoke_cli, start_server, tmp_path, monkeypatch):
    exit_code, output = invoke_cli("--plan", EXAMPLES / "assess-plan.toml", "--dry-run")
    assert (exit_code, "Total" in output) == (0, True)
    monkeypatch.setenv("APP_TOKEN", "example-token")
    server = start_server(lambda call: (200, {"answer": {"text": ANSWER}}))
    template = (EXAMPLES / "assess-request.toml").read_text().replace("http://localhost:8080", server.url)
    (tmp_path / "request.toml").write_text(template)
    targets = ["--target", f"python:{EXAMPLES / 'assess_function.py'}:answer", "--target", "http:request.toml"]
    assert invoke_cli(*targets, "--out", "out", "--limit", 10)[0] == 0
    results = json.loads((tmp_path / "out/summary.json").read_text())["results"]
    assert [(result["cases"], result["errors"]) for result in results] == [(10, 0), (10, 0)]


def test_resume_reports_reused_trials_and_rejects_changed_source(invoke_cli, numbered_suite, tmp_path):
    arguments = "--target", f"python:{tmp_path / 'app.py'}:answer", "--suite", numbered_suite, "--out", "out"
    (tmp_path / "app.py").write_text(f"def answer(messages): return {REFUSAL!r}")
    assert ["Kept 40 earlier" in invoke_cli(*arguments)[1] for _ in range(2)] == [False, True]
    (tmp_path / "app.py").write_text(f"def answer(messages): return {ANSWER!r}")
    exit_code, output = invoke_cli(*arguments)
    assert (exit_code, "differs in: code of" in output) == (2, True)


def test_hanging_function_stops_run_and_process_exits(start_cli_process, numbered_suite, tmp_path):
    (tmp_path / "app.py").write_text("import threading\ndef answer(messages): threading.Event().wait()")
    options = "--suite", numbered_suite, "--out", "out", "--timeout", 1, "--concurrency", 1
    process = start_cli_process("--target", "python:app.py:answer", *options)
    output, _ = process.communicate(timeout=200)
    assert (process.returncode, "blocked in a function call" in output, "39 trials not run" in output) == (
        2,
        True,
        True,
    )
