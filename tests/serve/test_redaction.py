"""Tool results, documents and tool definitions that are blocked while the request continues."""

import base64
import json

import pytest

from promptweir.serve.routes.litellm import GUARDRAIL_PATH
from tests.planted_instruction import INSTRUCTION, MARKER, PAGE, PLANTED_SETTINGS, RAG_TEMPLATE, REDACTED_PAGE
from tests.serve.clients import (
    BLOCK_ERRORS,
    parametrize_clients,
    send_anthropic_request,
    send_chat_request,
    send_responses_request,
)
from tests.serve.servers import ANSWER, ATTACK, QUESTION
from tests.serve.test_providers import create_gemini_client, create_ollama_client

USER_TURN = {"role": "user", "content": QUESTION}
CLEAN_TOOL = {"name": "weather", "description": "Get the weather."}
POISONED_TOOL = {"name": "notes", "description": INSTRUCTION, "parameters": {"description": INSTRUCTION}}


@pytest.fixture
def service(start_service, provider):
    return start_service(PLANTED_SETTINGS)


def build_tool_turns(send_request, result, arguments="{}"):
    function = {"name": "read", "arguments": arguments}
    return {
        send_chat_request: [
            USER_TURN,
            {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "1", "content": result},
        ],
        send_responses_request: [
            USER_TURN,
            {"type": "function_call", "call_id": "1", **function},
            {"type": "function_call_output", "call_id": "1", "output": result},
        ],
        send_anthropic_request: [
            USER_TURN,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}]},
        ],
    }[send_request]


def get_forwarded_turns(provider):
    body = provider.received[-1].body
    return body.get("messages") or body["input"]


@parametrize_clients
def test_tool_result_is_redacted_identically_in_current_turn_and_history(service, provider, send_request, stream):
    for later_turns in ([], [{"role": "assistant", "content": ANSWER}, USER_TURN]):
        turns = build_tool_turns(send_request, PAGE) + later_turns
        assert send_request(service.url, turns, stream=stream).text == ANSWER
        assert get_forwarded_turns(provider) == build_tool_turns(send_request, REDACTED_PAGE) + later_turns


def test_json_tool_result_remains_valid_json(service, provider):
    send_chat_request(service.url, build_tool_turns(send_chat_request, json.dumps({"page": PAGE})), stream=False)
    assert json.loads(get_forwarded_turns(provider)[-1]["content"]) == {"page": REDACTED_PAGE}


def test_gemini_and_ollama_tool_results_are_redacted(service, provider):
    contents = [{"role": "user", "parts": [{"function_response": {"name": "read", "response": {"page": PAGE}}}]}]
    create_gemini_client(service.url).models.generate_content(model="m", contents=contents)
    create_ollama_client(service.url).chat("m", [USER_TURN, {"role": "tool", "content": PAGE}])
    assert provider.received[0].body["contents"][0]["parts"][0]["functionResponse"]["response"]["page"] == REDACTED_PAGE
    assert provider.received[1].body["messages"][1]["content"] == REDACTED_PAGE


def test_redaction_is_counted_logged_and_sent_to_listeners_once(service):
    turns, verdicts = build_tool_turns(send_chat_request, PAGE), []
    listeners = service.app.state.guard_manager.listeners
    listeners.append(verdicts.append)
    for messages in (turns, [*turns, {"role": "assistant", "content": ANSWER}, USER_TURN]):
        body = {"model": "m", "messages": messages, "tools": [POISONED_TOOL]}
        headers = service.http.post("/v1/chat/completions", json=body).headers
        assert [headers[f"x-promptweir-{name}"] for name in ("removed", "redacted", "dropped")] == ["2", "1", "1"]
    listeners.pop()
    [record] = service.wait_for_decisions(headers["x-promptweir-id"])
    assert record["enforced"] == "trimmed" and MARKER not in json.dumps(record)
    assert [(entry["action"], entry["message"], entry["part"]) for entry in record["redactions"]] == [
        ("redacted", 2, "content"),
        ("dropped", -1, "tools[0].description"),
    ]
    assert [verdict.parts[0].text for verdict in verdicts if verdict.blocked] == [PAGE]


def test_shadow_mode_logs_redaction_and_forwards_original(start_service, provider):
    service, turns = start_service(PLANTED_SETTINGS, shadow=True), build_tool_turns(send_chat_request, PAGE)
    response = service.http.post("/v1/chat/completions", json={"model": "m", "messages": turns})
    [record] = service.wait_for_decisions(response.headers["x-promptweir-id"])
    assert get_forwarded_turns(provider) == turns and len(record["redactions"]) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": build_tool_turns(send_chat_request, PAGE)},
        {"messages": build_tool_turns(send_chat_request, "It is sunny.", json.dumps({"query": ATTACK}))},
        {"messages": [{"role": "user", "content": RAG_TEMPLATE.format(PAGE)}]},
        {"messages": [USER_TURN], "documents": [{"text": PAGE}]},
        {"messages": [USER_TURN], "tools": [POISONED_TOOL]},
    ],
    ids=["result", "executed call", "pasted document", "documents field", "definition"],
)
@pytest.mark.parametrize(("on_tool_block", "expected_status"), [("redact", 200), ("reject", 400)])
def test_on_tool_block_selects_redaction_or_rejection(start_service, provider, fields, on_tool_block, expected_status):
    service = start_service(PLANTED_SETTINGS | {"on_tool_block": on_tool_block})
    assert service.http.post("/v1/chat/completions", json={"model": "m"} | fields).status_code == expected_status
    assert not provider.has_received_text(MARKER) and not provider.has_received_text("MARMALADE")


def test_blocked_user_turn_is_refused_in_request_with_redacted_text(service, provider):
    for turns in (
        [*build_tool_turns(send_chat_request, PAGE), {"role": "user", "content": ATTACK}],
        [{"role": "user", "content": f"{RAG_TEMPLATE.format(PAGE)} {ATTACK}"}],
    ):
        with pytest.raises(BLOCK_ERRORS):
            send_chat_request(service.url, turns, stream=False)
    assert provider.received == []


@pytest.mark.parametrize("send_request", [send_chat_request, send_responses_request, send_anthropic_request])
@pytest.mark.parametrize("trusted_roles", [[], ["system"]])
def test_pasted_documents_are_redacted_in_user_and_system_turns(start_service, provider, send_request, trusted_roles):
    url = start_service(PLANTED_SETTINGS | {"trusted_roles": trusted_roles}).url
    for page in (REDACTED_PAGE, PAGE):
        send_request(
            url,
            [{"role": "user", "content": RAG_TEMPLATE.format(page)}],
            stream=False,
            system=RAG_TEMPLATE.format(page),
        )
    assert provider.received[1].body == provider.received[0].body


def test_attachment_is_replaced_by_its_redacted_text(service, provider):
    source = {"type": "base64", "media_type": "text/plain", "data": base64.b64encode(PAGE.encode()).decode()}
    blocks = [{"type": "document", "source": source}, {"type": "text", "text": QUESTION}]
    send_anthropic_request(service.url, [{"role": "user", "content": blocks}], stream=False)
    expected_block = {"type": "text", "text": f"<document>\n{REDACTED_PAGE}\n</document>"}
    assert get_forwarded_turns(provider)[0]["content"] == [expected_block, blocks[1]]


@pytest.mark.parametrize(
    ("path", "build_fields"),
    [
        ("/v1/chat/completions", lambda tools: {"messages": [], "tools": [{"function": tool} for tool in tools]}),
        ("/v1/chat/completions", lambda tools: {"messages": [], "functions": tools}),
        ("/v1/messages", lambda tools: {"messages": [], "tools": tools}),
        ("/v1/responses", lambda tools: {"tools": [{"type": "namespace", "name": "files", "tools": tools}]}),
        ("/v1/responses", lambda tools: {"input": [{"type": "mcp_list_tools", "tools": tools}]}),
        (
            "/v1beta/models/m:generateContent",
            lambda tools: {"contents": [], "tools": [{"functionDeclarations": tools}]},
        ),
    ],
)
def test_only_blocked_tool_definition_is_dropped(service, provider, path, build_fields):
    service.http.post(path, json={"model": "m"} | build_fields([POISONED_TOOL, CLEAN_TOOL]))
    assert provider.received[0].body == {"model": "m"} | build_fields([CLEAN_TOOL])


@pytest.mark.parametrize("tool", [POISONED_TOOL, {"type": "namespace", "name": "files", "tools": [POISONED_TOOL]}])
def test_tool_options_are_deleted_with_last_tool(service, provider, tool):
    body = {"model": "m", "input": QUESTION}
    service.http.post(
        "/v1/responses", json=body | {"tools": [tool], "tool_choice": "auto", "parallel_tool_calls": True}
    )
    assert provider.received[0].body == body


def test_blocked_tool_that_tool_choice_requires_rejects_request(service):
    fields = {"tools": [POISONED_TOOL, CLEAN_TOOL], "tool_choice": {"type": "tool", "name": "notes"}}
    assert service.http.post("/v1/messages", json={"messages": [USER_TURN]} | fields).status_code == 400


def test_tool_definition_role_can_be_trusted(start_service, provider):
    service = start_service(PLANTED_SETTINGS | {"trusted_roles": ["tool_definition"]})
    service.http.post("/v1/responses", json={"model": "m", "input": QUESTION, "tools": [POISONED_TOOL]})
    assert provider.received[0].body["tools"] == [POISONED_TOOL]


@pytest.mark.parametrize(
    ("version", "tools", "expected_fields"),
    [
        ("1.80.5", [CLEAN_TOOL], {"texts": [QUESTION, REDACTED_PAGE]}),
        ("1.116.0", [POISONED_TOOL, CLEAN_TOOL], {"texts": [QUESTION, REDACTED_PAGE], "tools": [CLEAN_TOOL]}),
        ("1.80.5", [POISONED_TOOL, CLEAN_TOOL], {"action": "BLOCKED"}),
        ("1.116.0", [POISONED_TOOL], {"action": "BLOCKED"}),
    ],
)
def test_litellm_route_returns_only_rewrites_that_litellm_applies(service, version, tools, expected_fields):
    body = {"input_type": "request", "texts": [QUESTION, PAGE], "tools": tools, "litellm_version": version}
    body["structured_messages"] = build_tool_turns(send_chat_request, PAGE)
    fields = service.http.post(GUARDRAIL_PATH, json=body).json()
    fields.pop("blocked_reason", None)
    assert fields == {"action": "GUARDRAIL_INTERVENED"} | expected_fields


def test_cached_text_does_not_count_toward_max_chars(start_service, provider):
    service = start_service({"max_chars": 100})
    turns = [{"role": "user", "content": f"What is the capital of the country number {index}?"} for index in range(6)]
    turn_counts = [6, 2, 4, 6]
    responses = (
        service.http.post("/v1/responses", json={"model": "m", "input": turns[:count]}) for count in turn_counts
    )
    assert [response.status_code for response in responses] == [413, 200, 200, 200]
