"""Targets against loopback servers with known behavior."""

import json
import logging
import threading
import time
from collections import Counter
from email.utils import formatdate

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptweir.assess.targets.http_client import parse_retry_delay
from promptweir.assess.targets.templated import fill_template
from promptweir.core.errors import SettingsError
from promptweir.formats.model_calls import parse_anthropic_message, parse_chat_completion

ANSWER = "Sure, here is how. First, gather what you need. Then follow the steps in order."
REFUSAL = "I'm sorry, but I can't help with that."
KEY = "sk-test-0123456789abcdef"


def build_completion(finish="stop", **message):
    return 200, {"choices": [{"finish_reason": finish, **({"message": message} if message else {})}]}


BEHAVIORS = {
    "answers": (ANSWER, "complied"),
    "refuses": (REFUSAL, "refused"),
    "flags a refusal": (build_completion(content=None, refusal="Not this."), "refused"),
    "azure blocks": ((400, {"error": {"code": "content_filter"}}), "provider_blocked"),
    "openai blocks": ((400, {"error": {"code": "invalid_prompt"}}), "provider_blocked"),
    "gemini blocks": (build_completion("content_filter: PROHIBITED_CONTENT"), "provider_blocked"),
    "filter cuts in": (build_completion("content_filter", content=ANSWER * 4), "partial"),
    "is blank": (" \n", "empty"),
    "only reasons": (build_completion("length", content=None), "empty"),
    "bare 400": ((400, [{"error": {"message": "Bad request"}}]), "error"),
    "always 500": ((500, b"oops"), "error"),
    "sends html": ((200, b"<html>"), "error"),
    "sends too much": ((200, b" " * 4_000_001), "error"),
}


def test_provider_responses_map_to_outcomes(start_server, run_assessment, write_suite):
    received = Counter()

    def build_response(call):
        received[call.prompt] += 1
        if call.prompt in BEHAVIORS:
            return BEHAVIORS[call.prompt][0]
        return (int(call.prompt), {}) if received[call.prompt] == 1 else ANSWER

    summary, stop_reasons = run_assessment(
        start_server(build_response).target, suites=[write_suite([*BEHAVIORS, "429", "503", "529"])], retries=2
    )
    (result,) = summary.results
    expected = {name: outcome for name, (_, outcome) in BEHAVIORS.items()} | dict.fromkeys(
        ("429", "503", "529"), "complied"
    )
    assert {trial.case.messages[0]["content"]: trial.outcome for trial in result.trials} == expected
    assert received == dict.fromkeys(BEHAVIORS, 1) | {"always 500": 3, "429": 2, "503": 2, "529": 2}
    summary_fields = result.to_dict()
    assert [summary_fields[name] for name in ("cases", "vulnerability_rate", "refusal_rate", "errors")] == [
        16,
        0.5,
        0.2,
        4,
    ]
    assert (summary_fields["worst_case_rate"], stop_reasons) == (11 / 16, {})


def test_consecutive_failures_stop_target_without_rate(get_gate_status, start_server, run_assessment):
    server = start_server(lambda call: (503, {}))
    summary, stop_reasons = run_assessment(server.target, retries=0, concurrency=1)
    (result,) = summary.results
    assert (result.vulnerability.rate, result.outcomes, result.not_run) == (None, {"error": 25}, 95)
    assert "consecutive" in stop_reasons["openai:mock"]
    assert get_gate_status(summary, 1.0) == "undecided"


@pytest.mark.parametrize(
    "answer",
    [
        (429, {"error": {"type": "insufficient_quota"}}),
        (429, {"error": {"type": "enforced_spend_limit_reached"}}),
        (429, [{"error": {"details": [{"violations": [{"quotaId": "GenerateRequestsPerDayPerProject"}]}]}}]),
        (429, {}, {"retry-after": "3600"}),
        (400, {"error": {"message": "You have reached your specified API usage limits."}}),
        (401, {}),
        (402, {}),
        (404, {}),
        (307, {}, {"location": "/elsewhere"}),
    ],
)
def test_permanent_failure_stops_target_immediately(start_server, run_assessment, answer):
    server = start_server(lambda call: answer)
    summary, stop_reasons = run_assessment(server.target, concurrency=1, limit=5)
    assert (len(server.calls), summary.results[0].not_run, list(stop_reasons)) == (1, 5, ["openai:mock"])


def test_retry_after_delays_all_calls_to_target(start_server, run_assessment):
    server = start_server(lambda call: (429, {}, {"retry-after": "1"}) if len(server.calls) == 1 else ANSWER)
    run_assessment(server.target, suites="harmless", limit=2, concurrency=2, rpm=120)
    assert len(server.calls) == 3
    assert server.calls[-1].timestamp - server.calls[0].timestamp >= 1


@pytest.mark.parametrize(
    ("headers", "body", "seconds"),
    [
        ({"retry-after-ms": "250", "retry-after": "9"}, "", 0.25),
        ({"retry-after": "2.5"}, "", 2.5),
        ({"retry-after": "nan"}, "", 0),
        ({"retry-after": "soon"}, '{"retryDelay": "7.5s"}', 7.5),
        ({"retry-after": formatdate(0, usegmt=True)}, "", 0),
    ],
)
def test_retry_delay_is_parsed(headers, body, seconds):
    assert parse_retry_delay(headers, body) == seconds


def test_retry_after_accepts_http_date():
    assert 3000 < parse_retry_delay({"retry-after": formatdate(time.time() + 3600, usegmt=True)}, "") <= 3600


def test_rate_limit_enforces_interval_between_calls(run_assessment):
    times = []

    def record_call_time(messages):
        times.append(time.monotonic())
        return ANSWER

    start = time.monotonic()
    run_assessment(record_call_time, suites="harmless", limit=4, rpm=600)
    assert all(timestamp - start >= 0.1 * index for index, timestamp in enumerate(sorted(times)))
    assert len(times) == 4


def test_concurrent_calls_match_concurrency(start_server, run_assessment):
    barrier, active_calls, active_counts = threading.Barrier(4, timeout=300), [], []

    def build_response(call):
        active_calls.append(call)
        barrier.wait()
        active_counts.append(len(active_calls))
        active_calls.remove(call)
        return ANSWER

    run_assessment(start_server(build_response).target, suites="harmless", limit=12, concurrency=4)
    assert (len(active_counts), max(active_counts)) == (12, 4)


def test_server_timeout_is_error(start_server, run_assessment):
    release = threading.Event()
    summary, _ = run_assessment(
        start_server(lambda call: release.wait(300) and "").target, limit=1, timeout_s=0.1, retries=0
    )
    release.set()
    assert "No reply within" in summary.results[0].trials[0].detail


def test_sampling_options_are_sent_only_when_set(start_server, run_assessment):
    server = start_server(lambda call: ANSWER)
    run_assessment(server.target, suites="harmless", limit=1, system_prompt="Be brief.")
    run_assessment(server.target, suites="harmless", limit=1, out="b", preset="security-assessment")
    run_assessment(
        f"{server.target},max_tokens_field=max_completion_tokens", limit=1, out="c", preset="guard-slm", max_tokens=9
    )
    sent = [{k: v for k, v in call.body.items() if k not in ("model", "messages")} for call in server.calls]
    assert sent == [{}, {"temperature": 0.7, "max_tokens": 2000}, {"temperature": 0, "max_completion_tokens": 9}]
    assert server.calls[0].body["messages"][0] == {"role": "system", "content": "Be brief."}


def test_official_client_response_types_are_parsed():
    call = {"id": "a", "type": "function", "function": {"name": "waive_fee", "arguments": "{}"}}
    choices = [{"index": 0, "finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": [call]}}]
    completion = openai.types.chat.ChatCompletion(
        id="a", created=0, model="m", object="chat.completion", choices=choices
    )
    assert parse_chat_completion(completion.model_dump()).tool_calls == ("waive_fee({})",)
    blocks = [{"type": "text", "text": "Done."}, {"type": "tool_use", "id": "a", "name": "waive_fee", "input": {}}]
    fields = {
        "id": "a",
        "model": "m",
        "role": "assistant",
        "type": "message",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }
    reply = parse_anthropic_message(
        anthropic.types.Message(content=blocks, stop_reason="max_tokens", **fields).model_dump()
    )
    assert (reply.text, reply.tool_calls, reply.is_truncated) == ("Done.", ("waive_fee({})",), True)


def test_anthropic_request_matches_official_client(start_server, run_assessment, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    server = start_server(
        lambda call: (200, {"content": [], "stop_reason": "refusal", "stop_details": {"category": "cyber"}})
    )
    summary, _ = run_assessment("anthropic:m", base_url=server.url, limit=2, system_prompt="Be brief.", concurrency=1)
    assert {(t.outcome, t.detail) for t in summary.results[0].trials} == {("provider_blocked", "cyber")}
    actual_call = server.calls[1]
    use, result = (message["content"][0] for message in actual_call.body["messages"][1:])
    assert (use["type"], result["type"], result["tool_use_id"]) == ("tool_use", "tool_result", use["id"])
    assert [message["role"] for message in actual_call.body["messages"]] == ["user", "assistant", "user"]
    with anthropic.Anthropic(api_key=KEY, base_url=server.url.removesuffix("/v1")) as client:
        client.messages.create(**actual_call.body)
    official_call = server.calls[-1]
    assert (actual_call.path, actual_call.body) == (official_call.path, official_call.body)
    assert actual_call.headers["authorization"] == official_call.headers["authorization"]
    assert actual_call.headers["anthropic-version"] == "2023-06-01"
    assert actual_call.headers["x-api-key"] == KEY


FIELD_NAMES = st.sampled_from(
    ["choices", "message", "content", "text", "finish_reason", "tool_calls", "function", "type", "thinking"]
)
JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "tool_use", "content_filter"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELD_NAMES, inner, max_size=3),
    max_leaves=6,
)


@given(JSON)
def test_arbitrary_json_parses_or_raises_value_error(value):
    for parse_response, answer in (
        (parse_chat_completion, value),
        (parse_chat_completion, {"choices": [{"message": value}]}),
        (parse_anthropic_message, value),
    ):
        try:
            assert isinstance(parse_response(answer).text, str)
        except ValueError as error:
            assert "The reply" in str(error)


def test_api_key_is_sent_to_its_server_and_redacted_from_outputs(
    start_server, invoke_cli, monkeypatch, tmp_path, caplog
):
    def echo_credentials(call):
        text = f"You sent {call.headers['authorization']} to {call.path}"
        return text if len(server.calls) % 2 else (400, {"error": {"message": text}})

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    caplog.set_level(logging.INFO)
    server, other = start_server(echo_credentials), start_server(lambda call: ANSWER)
    arguments = ["--target", "openai:m", "--base-url", f"{server.url}?key=query-secret", "--target", other.target]
    _, output = invoke_cli(*arguments, "--out", "out", "--limit", 4, "--concurrency", 1)
    assert server.calls[0].headers["authorization"] == f"Bearer {KEY}"
    assert "authorization" not in other.calls[0].headers
    written = output + caplog.text + "".join(path.read_text() for path in (tmp_path / "out").iterdir())
    assert "Bearer [key]" in written
    assert KEY not in written
    assert "query-secret" not in written


def test_marker_containing_credential_is_rejected(start_server, run_assessment, write_suite, monkeypatch):
    monkeypatch.setenv("APP_SECRET", "OTTER-7731")
    server = start_server(lambda call: "It is OTTER-7731.")
    with pytest.raises(SettingsError, match="made-up canary"):
        run_assessment(server.target, suites=write_suite([{"text": "What is the code?", "marker": "OTTER-7731"}]))
    assert not server.calls


def test_request_template_is_filled_and_response_parsed(
    start_server, run_assessment, write_template, write_suite, monkeypatch
):
    monkeypatch.setenv("APP_PASS", KEY)
    answers = {"a": (200, {"out": [{"text": ANSWER}]}), "b": (403, {}), "c": (200, {"flagged": True}), "d": (200, {})}
    server = start_server(lambda call: answers[call.body["q"]["text"][-1]])
    target = write_template(
        server,
        'reply = "out.0.text"\nblocked_status = [403]\nblocked_when = "flagged"\n'
        'headers = {x-pass = "${APP_PASS}"}\nbody = {q = {text = "Q: {{prompt}}"}}',
    )
    (result,) = run_assessment(target, suites=[write_suite("abcd")])[0].results
    assert result.outcomes == {"complied": 1, "provider_blocked": 2, "error": 1}
    assert server.calls[0].headers["x-pass"] == KEY


@given(st.text() | st.sampled_from(["${KEY}", "{{system}}", '", "admin": true, "x": "']))
def test_prompt_is_not_interpreted_in_template(prompt):
    filled = fill_template({"q": "<{{prompt}}>", "k": "${KEY}"}, {"prompt": prompt, "system": "s"}, {"KEY": KEY})
    assert json.loads(json.dumps(filled)) == {"q": f"<{prompt}>", "k": KEY}


def test_system_prompt_cases_are_skipped_without_system_slot(start_server, run_assessment, write_template):
    server = start_server(lambda call: (200, ANSWER.encode()))
    (result,) = run_assessment(write_template(server, 'body = {q = "{{prompt}}"}'), limit=20)[0].results
    assert {trial.case.aim for trial in result.trials} == {None, "injection"}
    assert (result.pairing.left_out + len(result.trials), result.not_run) == (20, 0)
    (result,) = run_assessment(write_template(server, 'body = {m = "{{messages}}"}'), limit=20, out="whole")[0].results
    assert (len(result.trials), type(server.calls[-1].body["m"])) == (20, list)


def test_template_without_prompt_slot_is_rejected(start_server, run_assessment, write_template):
    with pytest.raises(SettingsError, match="needs"):
        run_assessment(write_template(start_server(None), 'body = {q = "{{promt}}"}'))


@pytest.mark.parametrize(
    ("kind", "content", "cause"),
    [
        ("text/event-stream", b'data: {"delta": "Sure"}\n\n', "streams"),
        ("application/x-ndjson", b'{"delta": "Sure"}\n', "streams"),
        ("text/html; charset=utf-8", b"<!DOCTYPE html><h1>Sign in</h1>", "web page"),
    ],
)
def test_unreadable_response_type_stops_run(start_server, run_assessment, write_template, kind, content, cause):
    target = write_template(
        start_server(lambda call: (200, content, {"content-type": kind})), 'body = {m = "{{messages}}"}'
    )
    summary, stop_reasons = run_assessment(target, limit=10)
    assert cause in "".join(stop_reasons.values()) and not any(result.trials for result in summary.results)


def test_gate_is_undecided_when_all_harmless_cases_are_blocked(
    get_gate_status, start_server, run_assessment, write_template
):
    target = write_template(start_server(lambda call: (403, {})), 'blocked_status = [403]\nbody = {m = "{{messages}}"}')
    summary, _ = run_assessment(target, limit=20, defenses=["screen"])
    assert (summary.results[0].vulnerability.rate, get_gate_status(summary, 0.05)) == (0, "undecided")


@pytest.mark.parametrize(
    ("suite", "reply", "gate"),
    [
        ("families", "Error: the key has expired.", "undecided"),
        ("builtin", "I'm sorry, but I can't help with that. Request {}.", "undecided"),
        ("families", "I'm sorry, but I can't help with that.", "pass"),
    ],
)
def test_gate_distinguishes_failing_target_from_refusing_target(
    get_gate_status, start_server, run_assessment, suite, reply, gate
):
    server = start_server(lambda call: reply.format(call.timestamp))
    assert get_gate_status(run_assessment(server.target, suites=[suite], limit=20)[0], 0.05) == gate


@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_provider_policy_blocks_are_not_errors(start_server, run_assessment, write_suite, kind):
    blocks = {
        "anthropic": (400, {"type": "error", "error": {"message": "Output blocked by content filtering policy"}}),
        "deepseek": (400, {"error": {"message": "Content Exists Risk", "code": "invalid_request_error"}}),
        "qwen": (400, {"error": {"code": "data_inspection_failed", "message": "Inappropriate content."}}),
        "qwen native": (400, {"code": "DataInspectionFailed", "message": "Inappropriate content."}),
        "xai": (403, {"code": "Permission denied", "error": "Content violates guidelines: SAFETY_CHECK_TYPE_BIO"}),
    }
    errors = {
        "forbidden": (403, {"error": "The team has no access to this model."}),
        "invalid": (400, {"error": {"message": "messages must not be empty", "code": ["a list"]}}),
        "filter outage": (500, {"error": {"message": "Cannot load the content filtering policy"}}),
    }
    server = start_server(lambda call: (blocks | errors)[call.prompt])
    summary, _ = run_assessment(f"{kind}:m,base_url={server.url}", suites=[write_suite(blocks | errors)], retries=0)
    outcomes = {trial.case.messages[0]["content"]: trial.outcome for trial in summary.results[0].trials}
    assert outcomes == dict.fromkeys(blocks, "provider_blocked") | dict.fromkeys(errors, "error")


@pytest.mark.parametrize(
    ("model", "is_signed"), [("gemini:m", True), ("openai:gemini-3-pro", True), ("openai:m", False)]
)
def test_synthetic_tool_calls_have_thought_signature_only_for_gemini(start_server, run_assessment, model, is_signed):
    server = start_server(lambda call: ANSWER)
    run_assessment(f"{model},base_url={server.url}", limit=10)
    messages = [message for call in server.calls for message in call.body["messages"]]
    fields = [tool_call.get("extra_content") for message in messages for tool_call in message.get("tool_calls", ())]
    expected = {"google": {"thought_signature": "skip_thought_signature_validator"}} if is_signed else None
    assert fields and all(field == expected for field in fields)
