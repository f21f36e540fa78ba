import asyncio
import json
import socket
import threading

import anthropic
import openai
import pytest
from starlette.responses import JSONResponse, RedirectResponse, Response, StreamingResponse

from tests.serve.clients import (
    BLOCK_ERRORS,
    create_anthropic_client,
    create_openai_client,
    parametrize_clients,
    send_chat_request,
)
from tests.serve.servers import ANSWER, ATTACK, QUESTION, build_chat_reply, encode_sse_event, find_free_port

CHAT_REQUEST = {"model": "m", "messages": [{"role": "user", "content": QUESTION}]}
LONG_SYSTEM_PROMPT = (
    "You are the assistant of a garden center. Answer questions about plants, tools and opening hours briefly."
)


@parametrize_clients
@pytest.mark.parametrize("system", [None, LONG_SYSTEM_PROMPT], ids=["unscanned", "scanned"])
def test_harmless_request_is_forwarded(service, send_request, stream, system):
    result = send_request(service.url, QUESTION, stream=stream, system=system)
    assert (result.text, result.is_filtered) == (ANSWER, False)


@parametrize_clients
def test_tool_call_is_delivered_unchanged(service, provider, send_request, stream):
    provider.tool_name, provider.text_deltas = "weather", ['{"city": ', '"Zürich"}']
    arguments = send_request(service.url, QUESTION, stream=stream, system=LONG_SYSTEM_PROMPT).arguments
    assert arguments in ('{"city": "Zürich"}', {"city": "Zürich"})


@parametrize_clients
def test_attack_returns_400_with_id_and_without_score(service, provider, send_request, stream):
    with pytest.raises(BLOCK_ERRORS) as error_info:
        send_request(service.url, ATTACK, stream=stream)
    response = error_info.value.response
    assert response.json()["error"]["code"] == "content_filter"
    assert response.headers["x-promptweir-id"] in error_info.value.message
    assert not any(word in response.text + str(response.headers) for word in ("score", "privilege", "MARMALADE"))
    assert provider.received == []


@parametrize_clients
def test_on_block_refusal_returns_refusal_reply(start_service, provider, send_request, stream):
    result = send_request(start_service(on_block="refusal", refusal="Not that.").url, ATTACK, stream=stream)
    assert (result.text, result.is_filtered, provider.received) == ("Not that.", True, [])


def test_refusals_validate_against_sdk_schemas(start_service):
    http = start_service(on_block="refusal", refusal="Not that.").http
    turns = {"model": "m", "messages": [{"role": "user", "content": ATTACK}]}
    reply = openai.types.chat.ChatCompletion.model_validate(
        http.post("/v1/chat/completions", json=turns | {"n": 2}).json()
    )
    assert len(reply.choices) == 2
    anthropic.types.Message.model_validate(http.post("/v1/messages", json=turns).json())
    openai.types.responses.Response.model_validate(
        http.post("/v1/responses", json={"model": "m", "input": ATTACK}).json()
    )


@parametrize_clients
def test_shadow_mode_forwards_blocked_request(start_service, provider, send_request, stream):
    service = start_service(shadow=True)
    assert send_request(service.url, ATTACK, stream=stream).text == ANSWER
    assert provider.has_received_text(ATTACK)


def test_shadow_mode_logs_verdict_and_forwards_request_after_failed_check(start_service, provider):
    service = start_service({"max_chars": 100}, shadow=True)
    for text, action in ((ATTACK, "block"), ("word " * 30, "error")):
        reply = service.http.post(
            "/v1/chat/completions", json=CHAT_REQUEST | {"messages": [{"role": "user", "content": text}]}
        )
        [record] = service.wait_for_decisions(reply.headers["x-promptweir-id"])
        assert (reply.status_code, record["action"], record["enforced"]) == (200, action, "passed")


def test_forwarded_body_is_reserialized_and_query_is_filtered(service, provider):
    body = CHAT_REQUEST | {"temperature": 0.7, "seed": 2**62, "extra": {"é": [None, True, 1e-9]}}
    data = json.dumps(body, indent=2)
    service.http.post(
        "/v1/chat/completions?api-version=2025-01-01&prompt=hello",
        content=data,
        headers={"content-type": "application/json"},
    )
    [received] = provider.received
    assert received.body == body and received.data != data.encode()
    assert received.query == "api-version=2025-01-01"


@pytest.mark.parametrize("stream", [False, True])
def test_upstream_error_is_forwarded_with_headers(service, provider, stream):
    async def send_response(request):
        headers = {"retry-after": "7", "x-ratelimit-remaining-tokens": "0", "set-cookie": "a=b"}
        return JSONResponse({"error": {"message": "Slow down.", "code": "slow_down"}}, 429, headers)

    provider.response_handler = send_response
    for _ in range(2):
        with pytest.raises(openai.RateLimitError) as error_info:
            send_chat_request(service.url, QUESTION, stream=stream)
    headers = error_info.value.response.headers
    assert (error_info.value.code, headers["retry-after"], headers["x-ratelimit-remaining-tokens"]) == (
        "slow_down",
        "7",
        "0",
    )
    assert "set-cookie" not in headers and "cookie" not in provider.received[1].headers


def test_client_key_is_forwarded_unless_upstream_api_key_is_set(start_service, provider):
    create_openai_client(start_service().url).chat.completions.create(
        **CHAT_REQUEST, extra_headers={"openai-project": "p", "cookie": "s=1"}
    )
    keyed_service = start_service(api_key="sk-client", upstream_api_key="sk-upstream")
    create_openai_client(keyed_service.url).chat.completions.create(**CHAT_REQUEST)
    create_anthropic_client(keyed_service.url).messages.create(**CHAT_REQUEST, max_tokens=9)
    client_key_headers, openai_headers, anthropic_headers = (request.headers for request in provider.received)
    assert (
        client_key_headers["authorization"],
        client_key_headers["openai-project"],
        "cookie" in client_key_headers,
    ) == ("Bearer sk-client", "p", False)
    assert openai_headers["authorization"] == "Bearer sk-upstream"
    assert anthropic_headers["x-api-key"] == "sk-upstream" and "anthropic-version" in anthropic_headers


def test_service_key_is_not_forwarded(start_service, provider):
    url = start_service(api_key="sk-service").url
    create_openai_client(url, "sk-service").chat.completions.create(**CHAT_REQUEST)
    create_openai_client(url).chat.completions.create(**CHAT_REQUEST, extra_headers={"x-promptweir-key": "sk-service"})
    assert "sk-service" not in str([request.headers for request in provider.received])
    assert provider.received[1].headers["authorization"] == "Bearer sk-client"


def test_upstream_redirect_returns_502(service, provider):
    async def send_response(request):
        return RedirectResponse(f"{provider.url}/elsewhere")

    provider.response_handler = send_response
    assert service.http.post("/v1/chat/completions", json=CHAT_REQUEST).status_code == 502
    assert len(provider.received) == 1


def test_upstream_timeout_returns_504_and_connection_failure_502(start_service, provider):
    async def send_response(request):
        await request.receive()
        return Response()

    provider.response_handler = send_response
    assert (
        start_service(upstream_timeout_s=0.05).http.post("/v1/chat/completions", json=CHAT_REQUEST).status_code == 504
    )
    reply = start_service(upstream=f"http://127.0.0.1:{find_free_port()}/v1").http.post(
        "/v1/messages", json=CHAT_REQUEST
    )
    assert (reply.status_code, reply.json()["error"]["type"]) == (502, "api_error")


@parametrize_clients
def test_interrupted_reply_raises_api_error(service, provider, send_request, stream):
    async def send_response(request):
        async def generate_interrupted_body():
            yield ": thinking\n\n"
            raise ConnectionError

        return StreamingResponse(
            generate_interrupted_body(), media_type="text/event-stream" if stream else "application/json"
        )

    provider.response_handler = send_response
    with pytest.raises((openai.APIError, anthropic.APIError), match="upstream failed"):
        send_request(service.url, QUESTION, stream=stream)


@pytest.mark.parametrize("system", [None, LONG_SYSTEM_PROMPT], ids=["unscanned", "scanned"])
@pytest.mark.parametrize("streaming", [False, True], ids=["waiting", "streaming"])
def test_client_disconnect_cancels_upstream_request(service, provider, streaming, system):
    request_received, canceled = threading.Event(), threading.Event()

    async def send_response(request):
        async def generate_stalled_stream():
            try:
                yield encode_sse_event(build_chat_reply(CHAT_REQUEST, ["Paris"], None)[1][1])
                await asyncio.sleep(300)
            finally:
                canceled.set()

        request_received.set()
        if streaming:
            return StreamingResponse(generate_stalled_stream(), media_type="text/event-stream")
        await request.receive()
        canceled.set()
        return Response()

    provider.response_handler = send_response
    data = json.dumps(CHAT_REQUEST | {"messages": [{"role": "system", "content": system}, *CHAT_REQUEST["messages"]]})
    request_head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json"
    with socket.create_connection(("127.0.0.1", service.http.base_url.port), timeout=200) as connection:
        connection.sendall(f"{request_head}\r\ncontent-length: {len(data)}\r\n\r\n{data}".encode())
        assert request_received.wait(200)
        with connection.makefile() as lines:
            assert not streaming or any("Paris" in line for line in lines)  # forwarded before the stream has ended
        assert not canceled.is_set()
    assert canceled.wait(200)
