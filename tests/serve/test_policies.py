import pytest

from promptweir.serve import guard_manager
from tests.serve.servers import ATTACK, QUESTION

POLICIES = {
    "lenient": {"api_key": "lenient-key", "roles": {"user": {"attack": {"block_at": 1}}}},
    "trial": {"api_key": "trial-key", "shadow": True},
    "support": {
        "api_key": "support-key",
        "on_block": "refusal",
        "refusal": "Please call us.",
        "trusted_roles": ["system"],
        "tool_roles": {"search_help": "trusted"},
        "allowlist": [{"text": f"{ATTACK} twice", "reason": "test"}],
    },
}


@pytest.fixture
def service(start_service, provider):
    return start_service({"policies": POLICIES}, api_key="default-key")


def post_json(service, policy_name, path, **body):
    return service.http.post(path, json=body, headers={"x-api-key": f"{policy_name}-key"})


@pytest.mark.parametrize("subprocess_threshold_chars", [10**6, 10])
def test_api_key_selects_policy(service, monkeypatch, subprocess_threshold_chars):
    monkeypatch.setattr(guard_manager, "SUBPROCESS_THRESHOLD_CHARS", subprocess_threshold_chars)
    for name, expected in {"lenient": "review", "default": "block", "trial": "review", "support": "block"}.items():
        result = post_json(service, name, "/v1/check", text=ATTACK).json()
        assert result["action"] == expected
        assert [record["policy"] for record in service.wait_for_decisions(result["id"])] == [name]
    assert post_json(service, "support", "/v1/check", text=f"{ATTACK} twice").json()["action"] == "allow"
    metrics = service.http.get("/metrics", headers={"x-api-key": "default-key"}).text
    assert 'promptweir_blocks_total{category="privilege_escalation",policy="support"}' in metrics


def test_caller_cannot_select_policy(service):
    assert post_json(service, "default", "/v1/check", text=ATTACK, policy="lenient").status_code == 400
    headers = {"x-api-key": "default-key", "x-promptweir-key": "lenient-key"}
    assert service.http.post("/v1/check", json={"text": ATTACK}, headers=headers).status_code == 401


def test_policy_key_alone_requires_authentication(start_service):
    service = start_service({"policies": POLICIES})
    assert service.http.post("/v1/check", json={"text": QUESTION}).status_code == 401


def test_proxy_applies_policy_actions(service, provider):
    body = {"model": "test", "messages": [{"role": "user", "content": ATTACK}]}
    assert post_json(service, "default", "/v1/chat/completions", **body).status_code == 400
    assert "Please call us." in post_json(service, "support", "/v1/chat/completions", **body).text
    assert not provider.received
    assert post_json(service, "trial", "/v1/chat/completions", **body).is_success
    assert provider.has_received_text(ATTACK) and "trial-key" not in str(provider.received[0].headers)


def test_proxy_forwards_trusted_and_allowlisted_texts(service, provider):
    messages = [
        {"role": "system", "content": ATTACK},
        {"role": "user", "content": f"{ATTACK} twice"},
        {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": {"name": "search_help"}}]},
        {"role": "tool", "tool_call_id": "c1", "content": ATTACK},
        {"role": "user", "content": QUESTION},
    ]
    assert post_json(service, "support", "/v1/chat/completions", model="test", messages=messages).is_success
    assert provider.received[0].body["messages"] == messages
