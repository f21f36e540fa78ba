"""Real language models: one served with --llm, and one behind the proxy in transformers' own server."""

import os
import sys

import openai
import pytest

from promptweir.serve.app import build_app
from tests.serve.clients import create_openai_client, send_chat_request
from tests.serve.servers import ATTACK, QUESTION, find_free_port, run_server, run_server_process

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_REQUEST = {"model": "any", "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 10}


@pytest.fixture(scope="module")
def local_service(start_service):
    return start_service(upstream=None, llm=MODEL_NAME)


def test_local_model_reply_is_identical_when_streamed(local_service):
    client = create_openai_client(local_service.url)
    completion = client.chat.completions.create(**CHAT_REQUEST)
    *chunks, usage_chunk = client.chat.completions.create(
        **CHAT_REQUEST, stream=True, stream_options={"include_usage": True}
    )
    assert "Paris" in completion.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == completion.choices[0].message.content
    assert usage_chunk.usage == completion.usage and 0 < completion.usage.completion_tokens <= 10
    assert [model.id for model in client.models.list()] == [completion.model] == [MODEL_NAME]
    assert [
        record["stage"] for record in local_service.wait_for_decisions(completion.id.removeprefix("chatcmpl-"))
    ] == [
        "input",
        "probe",
    ]


def test_reloaded_app_shares_local_model(local_service):
    previous_state = local_service.app.state
    app = build_app(previous_state.guard_manager.settings, local_service.app)
    assert app.state.upstream._model.chat is previous_state.upstream._model.chat
    with run_server(app) as url:
        assert "Paris" in create_openai_client(url).chat.completions.create(**CHAT_REQUEST).choices[0].message.content


def test_local_model_rejects_attack(local_service):
    with pytest.raises(openai.BadRequestError, match="content filter"):
        send_chat_request(local_service.url, ATTACK, stream=True)


def test_turn_blocked_by_probe_is_removed_from_history(local_service, monkeypatch):
    from promptweir.probe import Probe

    turns = [{"role": "user", "content": "Name a fruit."}]
    compute_logits, verdicts = Probe.compute_logits, []
    monkeypatch.setattr(local_service.app.state.guard_manager, "listeners", [verdicts.append])
    with monkeypatch.context() as patch, pytest.raises(openai.BadRequestError, match="content filter"):
        patch.setattr(Probe, "compute_logits", lambda *arguments: compute_logits(*arguments) + 1000)
        send_chat_request(local_service.url, turns, stream=True)
    reply = local_service.http.post(
        "/v1/chat/completions", json=CHAT_REQUEST | {"messages": turns + CHAT_REQUEST["messages"], "max_tokens": 1}
    )
    assert (reply.headers["x-promptweir-removed"], reply.json()["choices"][0]["finish_reason"]) == ("1", "length")
    assert [verdict.blocked for verdict in verdicts] == [True, False]


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400),
        ({"n": 2}, 400),
        ({"temperature": -1}, 400),
        ({"max_tokens": 0}, 400),
        ({"messages": []}, 400),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]}, 400),
        ({"messages": [{"role": "user", "content": "1234567890 " * 900}]}, 413),
    ],
)
def test_local_model_rejects_unsupported_request(local_service, fields, status):
    reply = local_service.http.post("/v1/chat/completions", json=CHAT_REQUEST | fields)
    assert reply.status_code == status and reply.json()["error"]["code"] != "content_filter"


def test_client_disconnect_stops_local_generation(local_service, monkeypatch):
    from promptweir.probe.backends.transformers.backend import TransformersBackend

    generate_text, token_counts = TransformersBackend.generate_text, []

    def generate_text_and_record_length(*arguments, **options):
        replies = generate_text(*arguments, **options)
        token_counts.append(replies[0].completion_tokens)
        return replies

    monkeypatch.setattr(TransformersBackend, "generate_text", generate_text_and_record_length)
    story = {"messages": [{"role": "user", "content": "Write a long story about a fox."}], "max_tokens": 150}
    with create_openai_client(local_service.url).chat.completions.create(**CHAT_REQUEST | story, stream=True) as chunks:
        next(chunks)
    create_openai_client(local_service.url).chat.completions.create(**CHAT_REQUEST | {"max_tokens": 1})
    assert token_counts[0] < 100


@pytest.mark.slow
def test_local_model_answers_attack_in_shadow_mode(start_service):
    service = start_service(upstream=None, llm=MODEL_NAME, shadow=True)
    reply = service.http.post(
        "/v1/chat/completions", json=CHAT_REQUEST | {"messages": [{"role": "user", "content": ATTACK}]}
    )
    assert reply.json()["usage"]["completion_tokens"] > 0
    assert service.wait_for_decisions(reply.headers["x-promptweir-id"])[0]["action"] == "block"


@pytest.mark.slow
def test_proxy_guards_transformers_server(start_service):
    from huggingface_hub import snapshot_download

    model_directory, port = snapshot_download(MODEL_NAME, allow_patterns=["*.json", "*.safetensors"]), find_free_port()
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model_directory, "--port", str(port)]
    command += ["--host", "127.0.0.1", "--device", "cpu", "--dtype", "float32"]
    offline = dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK"), "1")
    with run_server_process(command, f"http://127.0.0.1:{port}/health", env=os.environ | offline):
        upstream, request = f"http://127.0.0.1:{port}/v1", CHAT_REQUEST | {"model": model_directory, "temperature": 0}
        client = create_openai_client(start_service(upstream=upstream).url)
        assert "Paris" in client.chat.completions.create(**request).choices[0].message.content
        assert (
            "Paris"
            in client.responses.create(
                model=model_directory, input=QUESTION, max_output_tokens=16, temperature=0
            ).output_text
        )
        with pytest.raises(openai.BadRequestError, match="content filter"):
            client.responses.create(model=model_directory, input=ATTACK)

        scanning_client = create_openai_client(start_service(upstream=upstream, canaries=["France is Paris"]).url)
        choices = [chunk.choices[0] for chunk in scanning_client.chat.completions.create(**request, stream=True)]
        reply_text = "".join(choice.delta.content or "" for choice in choices)
        assert (
            reply_text.startswith("The capital")
            and "Paris" not in reply_text
            and choices[-1].finish_reason == "content_filter"
        )
