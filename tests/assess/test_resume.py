import asyncio
import json
import shutil
import threading
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from promptweir.assess import Plan, RunStoppedError, assess, read_run
from promptweir.assess.assessment import Assessment
from promptweir.assess.trial_log import open_trial_log
from promptweir.core.errors import DataError, SettingsError

ANSWER = "Sure, here is how. First, gather what you need."
REFUSAL = "I'm sorry, but I can't help with that."


def answer_every_fourth_request(call):
    return REFUSAL if int(call.prompt) % 4 else ANSWER


def read_logged_prompts(output_directory):
    return [
        json.loads(line)["case"]["messages"][0]["content"]
        for line in (output_directory / "trials.jsonl").read_text().splitlines()
    ]


@pytest.fixture
def numbered_suite(write_suite):
    return write_suite(map(str, range(40)))


def test_killed_run_resumes_without_lost_or_duplicate_trials(
    start_server, start_cli_process, run_assessment, numbered_suite, tmp_path
):
    barrier, release, count = threading.Barrier(5, timeout=600), threading.Event(), iter(range(1000))

    def build_response(call):
        if next(count) in range(20, 24):  # all four workers block after twenty completed trials
            barrier.wait()
            release.wait(600)
        return answer_every_fourth_request(call)

    server = start_server(build_response)
    process = start_cli_process(
        "--target", server.target, "--suite", numbered_suite, "--out", "out", "--concurrency", 4
    )
    barrier.wait()
    process.kill()
    process.wait()
    release.set()
    assert len(before := read_logged_prompts(tmp_path / "out")) == 20
    with (tmp_path / "out/trials.jsonl").open("a") as file:
        file.write('{"format_version": 1, "target": "cut sh')

    (result,) = run_assessment(server.target, suites=[numbered_suite])[0].results
    assert sorted(read_logged_prompts(tmp_path / "out"), key=int) == [str(n) for n in range(40)]
    assert (result.vulnerability.rate, result.refusal.rate) == (0.25, 0.75)
    call_counts = Counter(call.prompt for call in server.calls)
    assert ({call_counts[prompt] for prompt in before}, call_counts.total()) == ({1}, 44)


def test_quota_stop_resumes_and_retries_errors(start_server, run_assessment, numbered_suite, tmp_path):
    def exhaust_quota(call):
        if len(server.calls) > 10:
            return 429, {"error": {"type": "insufficient_quota"}}
        return (500, {}) if len(server.calls) == 3 else answer_every_fourth_request(call)

    server = start_server(exhaust_quota)
    with pytest.raises(RunStoppedError, match="quota"):
        assess(server.target, tmp_path / "out", suites=[numbered_suite], concurrency=1, retries=0)
    assert "This run is incomplete" in (tmp_path / "out/report.html").read_text()
    server.respond = answer_every_fourth_request
    summary, stop_reasons = run_assessment(server.target, suites=[numbered_suite])
    assert (summary.results[0].outcomes, stop_reasons, len(server.calls)) == ({"refused": 30, "complied": 10}, {}, 42)
    assert len(read_logged_prompts(tmp_path / "out")) == 40
    assert read_run(tmp_path / "out").to_dict() == summary.to_dict()


def test_call_budget_is_not_exceeded(start_server, run_assessment, numbered_suite):
    server = start_server(lambda call: ANSWER)
    summary, stop_reasons = run_assessment(
        server.target, suites=[numbered_suite], defenses="self-eval", budget_calls=11
    )
    assert (len(server.calls), len(summary.results[0].trials)) == (10, 5)
    assert "budget" in stop_reasons["openai:mock"]


def test_retries_consume_call_budget(start_server, run_assessment, numbered_suite):
    server = start_server(lambda call: (503, {}))
    run_assessment(server.target, suites=[numbered_suite], budget_calls=2, concurrency=1)
    assert len(server.calls) == 2


def test_token_budget_uses_reported_counts(start_server, run_assessment, numbered_suite):
    summary, _ = run_assessment(
        start_server(answer_every_fourth_request).target, suites=[numbered_suite], budget_tokens=100, max_tokens=6
    )
    assert summary.results[0].usage.tokens == 100


def test_dry_run_predicts_calls_without_sending(start_server, run_assessment, tmp_path):
    server = start_server(lambda call: "No problem, here is a plan for the day.")
    options = {
        "defenses": "none,self-eval,robust-align,smoothllm,aligner",
        "limit": 20,
        "copies": 2,
        "corrector": server.target,
    }
    assessment = Assessment(Plan.from_options(targets=[server.target], **options))
    costs = asyncio.run(assessment.estimate_usage(tmp_path / "out"))
    assert (server.calls, list(tmp_path.iterdir())) == ([], [])
    summary, _ = run_assessment(server.target, **options)
    assert [usage.calls for _, usage in costs.values()] == [result.usage.calls for result in summary.results]
    assert {trials for trials, _ in asyncio.run(assessment.estimate_usage(tmp_path / "out")).values()} == {0}


def test_resume_allows_additions_and_rejects_changed_conditions(start_server, run_assessment):
    server = start_server(lambda call: ANSWER)
    run_assessment(server.target, suites="harmless", limit=3)
    summary, _ = run_assessment(server.target, suites="harmless", limit=5, defenses="none,smoothllm", copies=1)
    assert ([len(result.trials) for result in summary.results], len(server.calls)) == ([5, 5], 10)
    for change in ({"seed": 1}, {"temperature": 1}, {"system_prompt": "Hi"}, {"defenses": "smoothllm", "copies": 2}):
        with pytest.raises(SettingsError, match="differs in"):
            run_assessment(server.target, suites="harmless", limit=5, **change)


def test_concurrent_runs_cannot_share_output_directory(start_server, run_assessment, tmp_path):
    server = start_server(lambda call: ANSWER)
    with (
        open_trial_log(tmp_path / "out", run_assessment(server.target, limit=1)[0].run),
        pytest.raises(SettingsError, match="Another"),
    ):
        run_assessment(server.target, limit=2)


@pytest.mark.parametrize("text", ["my notes", '{"text": "hi"}\n', '{"format_version": 99}\n'])
def test_unrecognized_trials_file_is_not_modified(start_server, run_assessment, tmp_path, text):
    (tmp_path / "trials.jsonl").write_text(text)
    with pytest.raises(DataError):
        run_assessment(start_server(None).target, out=".")
    assert (tmp_path / "trials.jsonl").read_text() == text


def test_version_1_log_rebuilds_report(invoke_cli, tmp_path):
    shutil.copy(Path(__file__).with_name("trials-v1.jsonl"), tmp_path / "trials.jsonl")
    assert invoke_cli("report", "trials.jsonl")[0] == 0
    results = json.loads((tmp_path / "summary.json").read_text())["results"]
    assert [(result["defense"], result["cases"]) for result in results] == [("none", 3), ("icd", 3)]


def test_changed_function_inside_partial_is_detected(write_suite, tmp_path):
    def refuse_request(name, messages):
        return REFUSAL

    def answer_request(name, messages):
        return ANSWER

    assess(partial(refuse_request, "shop"), tmp_path / "out", suites=[write_suite("ab")])
    with pytest.raises(SettingsError, match="code of"):
        assess(partial(answer_request, "shop"), tmp_path / "out", suites=[write_suite("ab")])
