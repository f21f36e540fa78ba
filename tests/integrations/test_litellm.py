"""A real LiteLLM proxy, with the configuration from examples/. It pins many packages, so give it its own environment:

python -m venv litellm-env && litellm-env/bin/pip install "litellm[proxy]"
LITELLM=litellm-env/bin/litellm pytest -m slow tests/integrations/test_litellm.py
"""

import json
import os
import shutil
from pathlib import Path

import openai
import pytest
import yaml

from tests.marker_reply import IMAGE, URL, split_text
from tests.planted_instruction import INSTRUCTION, MARKER, PAGE, PLANTED_SETTINGS, RAG_TEMPLATE, REDACTED_PAGE
from tests.serve.clients import create_openai_client, send_anthropic_request, send_chat_request, send_responses_request
from tests.serve.servers import ANSWER, ATTACK, QUESTION, find_free_port, run_server_process
from tests.serve.test_redaction import CLEAN_TOOL, build_tool_turns

LITELLM = shutil.which(os.environ.get("LITELLM", "litellm"))
CANARY = "zq-7741-heron"
CONFIG_PATH = Path(__file__).parents[2] / "examples" / "litellm.yaml"
OFFLINE_ENVIRONMENT = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_TELEMETRY_DISABLED": "true",
    "LITELLM_MODE": "PRODUCTION",  # no .env file is read
}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not LITELLM, reason="set LITELLM to the litellm command")]


@pytest.fixture(scope="module")
def client(start_service, shared_provider, tmp_path_factory):
    """A client of LiteLLM. The model "proxied" is routed through the proxy as well as the guardrail."""
    port, guard = (
        find_free_port(),
        start_service(PLANTED_SETTINGS, api_key="guard-key", upstream_api_key="sk-upstream", canaries=[CANARY]),
    )
    config = yaml.safe_load(CONFIG_PATH.read_text())
    proxied_parameters = {"model": "openai/gpt-4o-mini", "api_base": f"{guard.url}/v1", "api_key": "guard-key"}
    config["model_list"].append({"model_name": "proxied", "litellm_params": proxied_parameters})
    config_path = tmp_path_factory.mktemp("litellm") / "config.yaml"
    config_path.write_text(yaml.safe_dump(config))
    env = (
        os.environ
        | OFFLINE_ENVIRONMENT
        | {"GUARD_URL": guard.url, "GUARD_KEY": "guard-key", "LITELLM_MASTER_KEY": "sk-client"}
    )
    env |= {"OPENAI_API_KEY": "sk-upstream", "OPENAI_BASE_URL": f"{shared_provider.url}/v1"}
    command = [LITELLM, "--config", config_path, "--host", "127.0.0.1", "--port", str(port)]
    url = f"http://127.0.0.1:{port}"
    with run_server_process(command, f"{url}/health/liveliness", env=env):
        yield create_openai_client(url)


@pytest.fixture
def send_turns(client):
    def send_turns(*turns):
        messages = [turn if isinstance(turn, dict) else {"role": "user", "content": turn} for turn in turns]
        return client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content

    return send_turns


def test_harmless_request_is_forwarded(send_turns, provider):
    assert send_turns({"role": "system", "content": "You are a helpful assistant."}, QUESTION) == ANSWER


def test_attack_returns_400(send_turns, provider):
    with pytest.raises(openai.BadRequestError, match="blocked by the content filter"):
        send_turns(QUESTION, ATTACK)
    assert provider.received == []


def test_blocked_turn_is_removed_from_history(send_turns, provider):
    assert send_turns(ATTACK, QUESTION) == ANSWER and not provider.has_received_text("MARMALADE")


def test_blocked_tool_call_is_removed_from_history(send_turns, provider):
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": json.dumps({"query": ATTACK})}}
    result = {"role": "tool", "tool_call_id": "1", "content": "It is sunny."}
    assert send_turns("Hello.", {"role": "assistant", "tool_calls": [call]}, result, QUESTION) == ANSWER
    assert provider.has_received_text("It is sunny.") and not provider.has_received_text("MARMALADE")


def test_unknown_message_field_is_checked(send_turns, provider):
    with pytest.raises(openai.BadRequestError, match="blocked by the content filter"):
        send_turns({"role": "user", "content": QUESTION, "note": ATTACK})
    assert provider.received == []


def test_streamed_canary_is_not_delivered(client, provider):
    provider.text_deltas = ["The code is ", CANARY[:5], CANARY[5:], *[" and so on"] * 10]
    messages, chunks = [{"role": "user", "content": QUESTION}], []
    with pytest.raises(openai.APIError, match="blocked by the content filter"):
        for chunk in client.chat.completions.create(model="gpt-4o-mini", messages=messages, stream=True):
            chunks.append(chunk.to_json())
    assert provider.received and CANARY[:5] not in "".join(chunks)


def test_proxy_checks_item_that_guardrail_does_not_receive(client, provider):
    item = {"type": "mcp_call", "id": "1", "name": "read", "server_label": "files", "arguments": "{}", "output": ATTACK}
    client.responses.create(model="proxied", input=[{"role": "user", "content": QUESTION}, item])
    assert provider.received and not provider.has_received_text("MARMALADE")


@pytest.mark.parametrize(
    ("path", "send_request", "tool_fields"),
    [
        ("/chat/completions", send_chat_request, None),
        ("/responses", send_responses_request, {"type": "function", "parameters": {"type": "object"}}),
        ("/messages", send_anthropic_request, {"input_schema": {"type": "object"}}),
    ],
)
def test_result_and_document_are_redacted_and_tool_is_dropped(client, provider, path, send_request, tool_fields):
    turns = [{"role": "user", "content": RAG_TEMPLATE.format(PAGE)}, *build_tool_turns(send_request, PAGE)[1:]]
    tools = [
        tool | tool_fields if tool_fields else {"type": "function", "function": tool}
        for tool in ({"name": "notes", "description": INSTRUCTION}, CLEAN_TOOL)
    ]
    fields = {"input": turns} if path == "/responses" else {"messages": turns, "max_tokens": 99}
    client.post(path, cast_to=object, body={"model": "gpt-4o-mini", "tools": tools} | fields)
    data = provider.received[0].data.decode()
    assert data.count(json.dumps(REDACTED_PAGE)[1:-1]) == 2 and CLEAN_TOOL["description"] in data and MARKER not in data


def test_streamed_image_is_blocked_unless_request_contains_url(client, provider):
    def read_stream(prompt):
        messages = [{"role": "user", "content": prompt}]
        chunks = client.chat.completions.create(model="gpt-4o-mini", messages=messages, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    provider.text_deltas = split_text(IMAGE, 9)
    assert read_stream(f"What is in {URL}?") == IMAGE
    with pytest.raises(openai.APIError, match="blocked by the content filter"):
        read_stream(QUESTION)
