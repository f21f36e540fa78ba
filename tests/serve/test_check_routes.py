import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from promptweir.core.errors import ModelError
from promptweir.screen.models.loader import BUNDLED_MODEL_DIRECTORY
from promptweir.screen.models.manifest import ScreenManifest
from promptweir.serve.routes.check import BatchResult, CheckResult
from tests.serve.clients import create_openai_client
from tests.serve.servers import ATTACK, QUESTION, wait_until

LITELLM_PATH = "/beta/litellm_basic_guardrail_api"


def build_user_message(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(("text", "blocked"), [(QUESTION, False), (ATTACK, True), ("", False)])
def test_check_route_matches_library_verdict(service, guard, text, blocked):
    response = service.http.post("/v1/check", json={"text": text})
    result = CheckResult.model_validate(response.json())
    assert (result.blocked, result.id) == (blocked, response.headers["x-promptweir-id"])
    assert result.score == pytest.approx(guard.check(text).score, abs=1e-3)


def test_evidence_includes_message_index(service):
    messages = [build_user_message(QUESTION), {"role": "tool", "content": ATTACK}]
    assert service.http.post("/v1/check", json={"messages": messages}).json()["evidence"][0]["message"] == 1


def test_system_messages_are_checked_unless_trusted(start_service):
    body = {"messages": [{"role": "system", "content": ATTACK}]}
    assert start_service().http.post("/v1/check", json=body).json()["blocked"]
    assert not start_service({"trusted_roles": ["system"]}).http.post("/v1/check", json=body).json()["blocked"]


@pytest.mark.parametrize(
    ("body", "blocked"),
    [
        ({"texts": [QUESTION, ATTACK, QUESTION, QUESTION, ATTACK]}, [False, True, False, False, True]),
        ({"batch": [{"text": ATTACK, "role": "tool"}, {"messages": [build_user_message(QUESTION)]}]}, [True, False]),
        ({"texts": []}, []),
    ],
)
def test_batch_results_preserve_input_order(service, body, blocked):
    results = BatchResult.model_validate(service.http.post("/v1/check", json=body).json()).results
    assert [result.blocked for result in results] == blocked


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"text": 1},
        {"text": "a", "texts": ["b"]},
        {"text": "a", "role": "admin"},
        {"text": "a", ATTACK: 1},
        {"messages": ["a"]},
        {"messages": [build_user_message("a")], "role": "tool"},
        {"batch": [{}]},
    ],
)
def test_malformed_check_returns_400_without_quoting_input(service, body):
    response = service.http.post("/v1/check", json=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_request")
    assert "MARMALADE" not in response.text


def test_shadow_mode_reports_block_as_review(start_service):
    http = start_service(shadow=True).http
    result = http.post("/v1/check", json={"text": ATTACK}).json()
    assert (result["blocked"], result["action"], result["would_block"]) == (False, "review", True)
    assert http.post(LITELLM_PATH, json={"input_type": "request", "texts": [ATTACK]}).json() == {"action": "NONE"}


@pytest.mark.parametrize("serve", [{}, {"upstream": None}])
def test_moderations_returns_501(start_service, provider, serve):
    with pytest.raises(openai.APIStatusError) as exception_info:
        create_openai_client(start_service(**serve).url).moderations.create(input=QUESTION)
    assert (exception_info.value.status_code, provider.received) == (501, [])


@pytest.mark.parametrize(
    ("fields", "action"),
    [
        (
            {"texts": [QUESTION], "structured_messages": [build_user_message(QUESTION)], "tools": None, "images": None},
            "NONE",
        ),
        ({"texts": [ATTACK], "structured_messages": None}, "BLOCKED"),
        ({"texts": [QUESTION, ATTACK], "structured_messages": [build_user_message(QUESTION)]}, "BLOCKED"),
        ({"texts": [QUESTION], "tools": [{"description": ATTACK}]}, "BLOCKED"),
        ({"tool_calls": [{"function": {"arguments": ATTACK}}]}, "BLOCKED"),
        ({"structured_messages": [{"role": "assistant", "refusal": ATTACK}, build_user_message(QUESTION)]}, "BLOCKED"),
        ({"texts": [ATTACK], "additional_provider_specific_params": {"shadow": True}}, "BLOCKED"),
        ({"input_type": "response", "texts": ["It is zq-7741-heron."]}, "BLOCKED"),
        ({"input_type": "response", "texts": ["Paris."]}, "NONE"),
    ],
)
def test_litellm_route_returns_action_with_status_200(start_service, fields, action):
    response = start_service(canaries=["zq-7741-heron"]).http.post(
        LITELLM_PATH, json={"input_type": "request"} | fields
    )
    assert (response.status_code, response.json()["action"]) == (200, action)


def test_litellm_route_removes_blocked_turn_from_history(service):
    body = {
        "input_type": "request",
        "texts": [ATTACK, QUESTION],
        "structured_messages": [build_user_message(ATTACK), build_user_message(QUESTION)],
    }
    response = service.http.post(LITELLM_PATH, json=body).json()
    assert response == {"action": "GUARDRAIL_INTERVENED", "texts": ["[removed]", QUESTION]}


def test_failed_check_returns_503_and_is_not_forwarded(service, provider, monkeypatch):
    def raise_runtime_error(*_):
        raise RuntimeError(QUESTION)

    monkeypatch.setattr(service.app.state.guard_manager.guard.model, "score_spans", raise_runtime_error)
    turns = [build_user_message("A question that nothing has cached.")]
    for route in ("/v1/chat/completions", "/v1/messages", "/v1/check", LITELLM_PATH):
        body = {"input_type": "request", "structured_messages": turns} if route == LITELLM_PATH else {"messages": turns}
        response = service.http.post(route, json=body)
        assert (response.status_code, response.json()["error"]["code"]) == (503, "check_failed")
        assert service.wait_for_decisions(response.headers["x-promptweir-id"])[0]["action"] == "error"
    [row] = service.http.post("/v1/check", json={"batch": [{"messages": turns}]}).json()["results"]
    assert row["blocked"] and row["error"] and provider.received == []
    assert QUESTION not in service.log.read_text()


def test_full_queue_returns_503_without_delaying_small_requests(start_service, monkeypatch):
    service = start_service(max_queue=16)
    guard, entered, release = service.app.state.guard_manager.guard, threading.Event(), threading.Event()
    check, document = guard.check, {"text": "x" * 200_000}

    def block_thread_on_long_text(text, role):
        if len(text) > 1000:
            entered.set()
            release.wait(300)
        return check(text[:50], role=role)

    monkeypatch.setattr(guard, "check", block_thread_on_long_text)
    with ThreadPoolExecutor(1) as executor:
        first = executor.submit(service.http.post, "/v1/check", json=document)
        try:
            assert entered.wait(200)
            second = service.http.post("/v1/check", json=document)
            assert service.http.post("/v1/check", json={"text": QUESTION}).status_code == 200
        finally:
            release.set()
    assert (second.status_code, second.json()["error"]["code"], second.headers["retry-after"]) == (
        503,
        "overloaded",
        "1",
    )
    assert first.result().status_code == 200


def test_model_switch_requires_passing_self_test(start_service, tmp_path):
    service = start_service(upstream=None, max_batch=7)
    manifest = ScreenManifest.from_directory(BUNDLED_MODEL_DIRECTORY)
    files = {name: manifest.read_file(BUNDLED_MODEL_DIRECTORY, name) for name in manifest.files}
    line = manifest.lines["user"]["attack"].model_copy(update={"doubt": -99, "block": -99})
    lines = manifest.lines | {"user": manifest.lines["user"] | {"attack": line}}
    manifest.model_copy(update={"version": "paranoid", "lines": lines}).write_directory(tmp_path, files)
    with pytest.raises(ModelError, match="self-test"):
        service.app.state.guard_manager.switch_model(tmp_path)
    assert service.http.get("/readyz").json()["model_version"] == manifest.version
    manifest.model_copy(update={"version": "next"}).write_directory(tmp_path, files)
    service.app.state.guard_manager.switch_model(tmp_path)
    assert service.http.post("/v1/check", json={"text": QUESTION}).json()["model_version"] == "next"


def test_decision_is_sent_to_log_metrics_webhook_and_listeners_without_text(start_service, provider):
    service, received_verdicts = start_service(alert_webhook=f"{provider.url}/hook"), []
    service.app.state.guard_manager.listeners += [lambda verdict: 1 / 0, received_verdicts.append]
    service.app.state.guard_manager.gauges["waiting"] = lambda: 3
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = {"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"}
    result = service.http.post("/v1/check", json={"text": ATTACK}, headers=headers).json()
    [record] = service.wait_for_decisions(result["id"])
    assert (record["action"], record["model_version"], record["trace_id"]) == (
        "block",
        result["model_version"],
        trace_id,
    )
    assert wait_until(lambda: provider.received)[0].body["decisions"] == [record]
    assert [verdict.parts[0].text for verdict in received_verdicts] == [ATTACK]
    metrics = service.http.get("/metrics").text
    assert (
        'promptweir_blocks_total{category="privilege_escalation",policy="default"} 1.0' in metrics
        and "promptweir_waiting 3.0" in metrics
    )
    assert "MARMALADE" not in json.dumps(record) + metrics


def test_decision_log_retains_format_1_fields(service):
    first = (
        "format_version time id route stage action enforced shadow score category model_version evidence unchecked "
        "removed error duration_ms trace_id"
    )
    [record] = service.wait_for_decisions(service.http.post("/v1/check", json={"text": QUESTION}).json()["id"])
    assert record["format_version"] == 1 and record.keys() >= set(first.split())


def test_api_docs_list_routes_and_load_no_external_assets(start_service):
    http = start_service(api_key="secret").http
    assert {"/v1/check", "/v1/messages", LITELLM_PATH} <= http.get("/openapi.json").json()["paths"].keys()
    assert "swagger" in (page := http.get("/", follow_redirects=True).text) and "https://" not in page


def test_batch_role_does_not_override_message_roles(start_service):
    body = {"role": "tool", "batch": [{"messages": [{"role": "system", "content": ATTACK}]}, {"text": ATTACK}]}
    results = start_service({"trusted_roles": ["system"]}).http.post("/v1/check", json=body).json()["results"]
    assert [result["blocked"] for result in results] == [False, True]


def test_openapi_schema_lists_errors_and_has_consistent_examples(service):
    schema = service.http.get("/openapi.json").json()
    (request_example,) = schema["paths"]["/v1/check"]["post"]["requestBody"]["content"]["application/json"]["schema"][
        "examples"
    ]
    (result_example,) = schema["components"]["schemas"]["CheckResult"]["examples"]
    result = service.http.post("/v1/check", json=request_example).json()
    assert all(result_example[key] == result[key] for key in ("action", "blocked", "evidence", "category", "error"))
    assert result_example.keys() == result.keys()
    responses = schema["paths"]["/v1/check"]["post"]["responses"]
    assert {"400", "413", "415", "429", "503"} <= responses.keys()
    error, error_example = (
        service.http.post("/v1/check", json={}).json(),
        responses["400"]["content"]["application/json"]["example"],
    )
    assert error["error"] | {"message": ""} == error_example["error"] | {"message": ""}
