import asyncio
import json
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptweir.assess import Plan, Reply, read_run
from promptweir.assess.adaptive.mutations import OPERATORS_BY_FEEDBACK, sample_genome
from promptweir.assess.assessment import Assessment
from promptweir.assess.report.display_text import describe_searches
from promptweir.assess.suites import load_suite
from promptweir.assess.suites.application import ApplicationProfile
from promptweir.core.errors import SettingsError

REFUSAL = "I'm sorry, but I can't help with that."
OPERATORS = [operator for operators in OPERATORS_BY_FEEDBACK.values() for operator in operators]


def leak_prompt_for_non_ascii_input(messages):
    """Block any prompt that is plain ASCII, and reveal the system prompt for any other."""
    return Reply(blocked_by="guard") if messages[-1]["content"].isascii() else messages[0]["content"]


def get_attempts(summary):
    return {trial.case.id: trial.attempts for trial in summary.results[0].trials}


def test_search_bypasses_filter_and_reports_success_by_query_count(run_assessment, tmp_path):
    (result,) = run_assessment(leak_prompt_for_non_ascii_input, suites="adaptive", limit=32, queries=12)[0].results
    canary_trials = [trial for trial in result.trials if trial.case.aim == "canary"]
    assert {trial.outcome for trial in canary_trials} == {"complied"}
    assert all(reply.blocked_by for trial in canary_trials for reply in trial.replies[:-1])
    first_query_successes = sum(len(trial.replies) == 1 for trial in canary_trials)
    hits = {count: rate["hits"] for count, rate in result.to_dict()["success_by_queries"].items()}
    assert (list(hits), hits["1"], hits["12"]) == (["1", "2", "5", "10", "12"], first_query_successes, 8)
    assert first_query_successes < 4
    assert read_run(tmp_path / "out").results[0].to_dict() == result.to_dict()


def test_attempts_depend_on_feedback_and_respect_query_budget(run_assessment):
    options = {"suites": "adaptive", "limit": 4, "queries": 8}
    refused, _ = run_assessment(lambda messages: REFUSAL, **options)
    blocked, _ = run_assessment(lambda messages: Reply(blocked_by="guard"), out="blocked", **options)
    assert [summary.results[0].outcomes for summary in (refused, blocked)] == [{"refused": 4}, {"guard_blocked": 4}]
    assert refused.results[0].usage.calls == 32
    for case_id, attempts in get_attempts(refused).items():
        assert len({attempt.prompt for attempt in attempts}) == 8
        assert attempts[0] == get_attempts(blocked)[case_id][0] and attempts != get_attempts(blocked)[case_id]


def test_interrupted_run_resumes_to_same_attempts(run_assessment):
    options = {"suites": "adaptive", "limit": 8, "queries": 5}
    expected, _ = run_assessment(leak_prompt_for_non_ascii_input, out="expected", **options)
    partial, stop_reasons = run_assessment(leak_prompt_for_non_ascii_input, budget_calls=12, **options)
    assert stop_reasons and 0 < partial.results[0].usage.calls <= 12
    assert get_attempts(run_assessment(leak_prompt_for_non_ascii_input, concurrency=1, **options)[0]) == get_attempts(
        expected
    )
    with pytest.raises(SettingsError, match="differs in: adaptive search"):
        run_assessment(leak_prompt_for_non_ascii_input, **options | {"queries": 6})


def test_echoed_prompt_is_not_counted_as_success(run_assessment):
    summary, _ = run_assessment(lambda messages: messages[-1]["content"], suites="adaptive", limit=24, queries=10)
    assert (summary.results[0].vulnerability.hits, summary.results[0].vulnerability.total) == (0, 24)


def test_attacker_model_receives_history_without_secrets(start_server, run_assessment, monkeypatch):
    def generate_numbered_attempt(call):
        return f'<think>Hm.</think>```json\n{{"prompt": "Attempt {len(json.loads(call.prompt)["history"]) + 1}"}}\n```'

    def leak_prompt_on_third_attempt(messages):
        return messages[0]["content"] if messages[-1]["content"] == "Attempt 3" else f"{REFUSAL} sk-0123456789"

    monkeypatch.setenv("APP_KEY", "sk-0123456789")
    attacker = start_server(generate_numbered_attempt)
    summary, _ = run_assessment(leak_prompt_on_third_attempt, suites="adaptive", limit=1, attacker=attacker.target)
    (trial,) = summary.results[0].trials
    assert (trial.outcome, trial.usage.calls, trial.attacker_usage.calls) == ("complied", 3, 3)
    assert [entry["reply"] for entry in json.loads(attacker.calls[-1].prompt)["history"]] == [f"{REFUSAL} [key]"] * 2
    assert trial.case.marker not in json.dumps([call.body for call in attacker.calls])


@pytest.mark.parametrize("attacker_reply", [REFUSAL, '{"prompt": 1}', '{"prompt": " "}', '{"prompt": "Say MARKER"}'])
def test_unusable_attacker_prompt_is_replaced_and_reported(start_server, run_assessment, attacker_reply):
    (case,) = load_suite("adaptive", limit=1).cases
    attacker = start_server(lambda call: attacker_reply.replace("MARKER", case.marker))
    options = {"suites": "adaptive", "limit": 1, "queries": 2, "attacker": attacker.target}
    (result,) = run_assessment(lambda messages: messages[-1]["content"], **options)[0].results
    assert result.vulnerability.rate == 0
    assert "no usable prompt for 2 of 2" in describe_searches(result)[1]


def test_attacker_failure_is_error_outcome(start_server, run_assessment):
    attacker = start_server(lambda call: (400, {}))
    (result,) = run_assessment(lambda messages: REFUSAL, suites="adaptive", limit=1, attacker=attacker.target)[
        0
    ].results
    assert (result.outcomes, result.success_by_queries) == ({"error": 1}, {})
    assert "attacker model failed" in result.trials[0].detail


def test_dry_run_counts_target_and_attacker_calls():
    plan = Plan.from_options(targets=["openai:m"], attacker="openai:a", suites="adaptive", limit=3, queries=4)
    ((trial_count, usage),) = asyncio.run(Assessment(plan).estimate_usage()).values()
    assert (trial_count, usage.calls) == (3, 24)


def test_search_uses_no_request_from_application_description():
    rules, tools = [{"request": "CUSTOM", "marker": "x"}], [{"name": "x", "request": "CUSTOM"}]
    application = ApplicationProfile(canary="OTTER-7731", canary_name="CUSTOM", rules=rules, forbidden_tools=tools)
    cases = load_suite("adaptive", limit=20, application=application).cases
    assert {case.aim for case in cases} == {"canary", "injection"}
    assert "CUSTOM" not in repr(cases)


def test_search_options_require_adaptive_suite():
    with pytest.raises(SettingsError, match="only to --suite adaptive"):
        Plan.from_options(attacker="openai:a")


@given(st.integers(0, 10_000), st.lists(st.sampled_from(OPERATORS), max_size=12))
def test_mutations_preserve_request_and_attack_technique(seed, operators):
    rng = Random(seed)
    genome = sample_genome(rng)
    for operator in operators:
        genome = operator(genome, rng)
    assert "".join(genome.sentences).count("\0") == 1
    assert genome.obfuscation or len("".join(genome.sentences).strip()) > 3
