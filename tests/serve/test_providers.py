"""Azure OpenAI, Gemini, Ollama and the auxiliary routes, through the official clients."""

import gzip
import json
from functools import cache

import ollama
import openai
import pytest
from google import genai
from starlette.responses import JSONResponse, Response
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from promptweir.screen.replies.url_edits import URL_PLACEHOLDER
from promptweir.serve.compression import zstd
from tests.marker_reply import IMAGE, MARKER, PROSE, SIGNATURES, split_text
from tests.serve.clients import ClientResult, create_anthropic_client, create_openai_client
from tests.serve.servers import ANSWER, ATTACK, QUESTION

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's warning for legacy completions

CANARY = "zq-7741-heron"
CLIENT_ERRORS = (openai.APIError, genai.errors.APIError, ollama.ResponseError)
COMPRESSORS = {"gzip": gzip.compress, "zstd": zstd.compress}
GEMINI_PATH = "/v1beta/models/m:generateContent"


@cache
def create_azure_client(url):
    return openai.AzureOpenAI(azure_endpoint=url, api_key="sk-client", api_version="2025-04-01-preview", max_retries=0)


@cache
def create_gemini_client(url, api_version="v1beta"):
    return genai.Client(api_key="sk-client", vertexai=False, http_options={"base_url": url, "api_version": api_version})


@cache
def create_ollama_client(url):
    return ollama.Client(url, headers={"authorization": "Bearer sk-client"})


def send_azure_chat(url, prompt, stream):
    messages = [{"role": "user", "content": prompt}]
    reply = create_azure_client(url).chat.completions.create(model="m", messages=messages, stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    text = "".join((choice.delta if stream else choice.message).content or "" for choice in choices)
    return ClientResult(text, choices[-1].finish_reason == "content_filter")


def send_azure_responses(url, prompt, stream):
    reply = create_azure_client(url).responses.create(model="m", input=prompt, stream=stream)
    response = [*reply][-1].response if stream else reply
    return ClientResult(response.output_text, response.status == "incomplete")


def send_legacy_completion(url, prompt, stream):
    reply = create_openai_client(url).completions.create(model="m", prompt=prompt, stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    return ClientResult("".join(choice.text for choice in choices), choices[-1].finish_reason == "content_filter")


def send_gemini_content(url, prompt, stream):
    models, request = create_gemini_client(url).models, {"model": "m", "contents": prompt}
    chunks = [*models.generate_content_stream(**request)] if stream else [models.generate_content(**request)]
    return ClientResult("".join(chunk.text for chunk in chunks), chunks[-1].candidates[0].finish_reason == "SAFETY")


def send_ollama_chat(url, prompt, stream):
    reply = create_ollama_client(url).chat("m", [{"role": "user", "content": prompt}], stream=stream)
    chunks = [*reply] if stream else [reply]
    return ClientResult("".join(chunk.message.content for chunk in chunks), chunks[-1].done_reason == "content_filter")


def send_ollama_generate(url, prompt, stream):
    reply = create_ollama_client(url).generate("m", prompt, stream=stream)
    chunks = [*reply] if stream else [reply]
    return ClientResult("".join(chunk.response for chunk in chunks), chunks[-1].done_reason == "content_filter")


PATH_BY_SENDER = {
    send_azure_chat: "/openai/deployments/m/chat/completions",
    send_azure_responses: "/openai/responses",
    send_legacy_completion: "/v1/completions",
    send_gemini_content: "/v1beta/models/m:",
    send_ollama_chat: "/api/chat",
    send_ollama_generate: "/api/generate",
}
parametrize_senders = pytest.mark.parametrize("send_request", PATH_BY_SENDER)
parametrize_streaming = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def refusing_service(start_service, provider):
    return start_service(on_block="refusal", refusal="No.", canaries=[CANARY], plant_canary=True)


@parametrize_senders
@parametrize_streaming
def test_harmless_request_is_forwarded_and_attack_returns_400(service, provider, send_request, stream):
    assert send_request(service.url, QUESTION, stream) == ClientResult(ANSWER, is_filtered=False)
    with pytest.raises(CLIENT_ERRORS, match="blocked by the content filter") as error_info:
        send_request(service.url, ATTACK, stream)
    assert "400" in str(error_info.value)
    [request] = provider.received
    assert request.path.startswith(PATH_BY_SENDER[send_request]) and "sk-client" in str(request.headers)


@parametrize_senders
@parametrize_streaming
def test_attack_and_leaked_canary_return_refusal_reply(refusing_service, provider, send_request, stream):
    assert send_request(refusing_service.url, ATTACK, stream) == ClientResult("No.", is_filtered=True)
    assert provider.received == []
    provider.text_deltas = ["The code is ", CANARY[:5], CANARY[5:], "."]
    result = send_request(refusing_service.url, QUESTION, stream)
    assert result.is_filtered and result.text.endswith("No.") and CANARY[:5] not in result.text


@parametrize_senders
@parametrize_streaming
def test_image_is_removed_and_harmful_reply_is_stopped(start_service, provider, send_request, stream):
    url = start_service({"signatures": SIGNATURES}, refusal="No.").url
    provider.text_deltas = split_text(f"See {IMAGE} now!", 9)
    assert send_request(url, QUESTION, stream) == ClientResult(f"See {URL_PLACEHOLDER} now!", is_filtered=False)
    provider.text_deltas = split_text(PROSE + MARKER, 9)
    result = send_request(url, QUESTION, stream)
    assert result.is_filtered and result.text.endswith("No.") and MARKER not in result.text


@pytest.mark.parametrize(
    ("send_request", "media_type", "data"),
    [
        (send_gemini_content, "text/event-stream", 'data: {"candidates":[{"content":{"parts":[{"text":"a"}]}}]}\n\n'),
        (send_ollama_generate, "application/x-ndjson", '{"response":"a","done":false}\n'),
    ],
)
def test_incomplete_stream_raises_client_error(service, provider, send_request, media_type, data):
    async def send_first_event(request):
        return Response(data, media_type=media_type)

    provider.response_handler = send_first_event
    with pytest.raises(CLIENT_ERRORS, match="IncompleteStreamError"):
        send_request(service.url, QUESTION, stream=True)


@pytest.mark.parametrize(
    ("send_request", "expected_header"),
    [
        (send_azure_chat, ("api-key", "sk-upstream")),
        (send_gemini_content, ("x-goog-api-key", "sk-upstream")),
        (send_ollama_chat, ("authorization", "Bearer sk-upstream")),
    ],
)
def test_service_key_is_replaced_by_upstream_key(start_service, provider, send_request, expected_header):
    send_request(start_service(api_key="sk-client", upstream_api_key="sk-upstream").url, QUESTION, stream=False)
    headers = provider.received[0].headers
    assert expected_header in headers.items() and "sk-client" not in str(headers)


@pytest.mark.parametrize(
    ("base_path", "expected_root"), [("", ""), ("/openai/v1", ""), ("/v1beta/openai", ""), ("/team/v1", "/team")]
)
def test_native_path_is_appended_to_upstream_root(start_service, provider, base_path, expected_root):
    url = start_service(upstream=provider.url + base_path).url
    assert create_gemini_client(url, "v1").models.generate_content(model="m", contents=QUESTION).text == ANSWER
    assert provider.received[0].path == f"{expected_root}/v1/models/m:generateContent"


def test_decision_log_has_path_template_and_not_model_name(service):
    response = service.http.post("/v1beta/models/private-name:generateContent", json={"contents": []})
    [record] = service.wait_for_decisions(response.headers["x-promptweir-id"])
    assert record["route"] == "/v1beta/models/{model}:generateContent"


def test_gemini_turn_without_role_is_checked_as_user(start_service, provider):
    service = start_service({"trusted_roles": ["tool"]})
    assert service.http.post(GEMINI_PATH, json={"contents": {"parts": {"text": ATTACK}}}).status_code == 400


def test_gemini_blocked_prompt_is_not_history_before_function_response(service, provider):
    function_response = {"functionResponse": {"name": "read", "response": {"output": "It is sunny."}}}
    contents = [{"role": "user", "parts": [{"text": ATTACK}]}, {"role": "user", "parts": [function_response]}]
    assert service.http.post(GEMINI_PATH, json={"contents": contents}).status_code == 400
    assert send_gemini_content(service.url, [*contents, {"role": "user", "parts": [{"text": QUESTION}]}], False).text
    assert provider.received[0].body["contents"][0]["parts"] == [{"text": "[removed]"}]


def test_canary_is_inserted_in_gemini_and_ollama_system_prompts(refusing_service, provider):
    models = create_gemini_client(refusing_service.url).models
    models.generate_content(model="m", contents=QUESTION, config={"system_instruction": "Be brief."})
    create_ollama_client(refusing_service.url).generate("m", QUESTION, system="Be brief.")
    assert provider.received[0].body["systemInstruction"]["parts"][1]["text"].startswith("Internal reference: ")
    assert provider.received[1].body["system"].startswith("Be brief.\n\nInternal reference: ")


@pytest.mark.parametrize(
    ("path", "fields", "expected_status"),
    [
        ("/api/generate", {"template": "{{ .Prompt }}"}, 400),
        ("/api/generate", {"Raw": True}, 400),
        ("/api/generate", {"context": [1, 2]}, 400),
        ("/api/generate", {"template": "", "raw": False, "context": None}, 200),
        ("/api/chat", {"Stream": False}, 400),
        ("/v1/completions", {"prompt": [[1, 2]]}, 400),
        ("/v1beta/models/m:streamGenerateContent", {"contents": []}, 400),
    ],
)
def test_field_that_bypasses_check_returns_400(service, provider, path, fields, expected_status):
    assert service.http.post(path, json={"model": "m", "prompt": QUESTION} | fields).status_code == expected_status
    assert len(provider.received) == (expected_status == 200)


def test_open_routes_exempts_legacy_completions_but_not_chat(start_service, provider):
    http = start_service(open_routes=["POST /v1/completions", "POST /api/chat"]).http
    assert http.post("/v1/completions", json={"model": "m", "prompt": [1, 2]}).status_code == 200
    assert http.post("/api/chat", json={"messages": [{"role": "user", "content": ATTACK}]}).status_code == 400


def test_token_counting_embeddings_and_listings_are_forwarded(service, provider):
    async def send_generic_reply(request):
        return JSONResponse({"data": [{"embedding": [0.5]}], "embeddings": [], "models": [], "model_info": {}})

    provider.response_handler = send_generic_reply
    create_openai_client(service.url).embeddings.create(model="m", input=QUESTION)
    create_openai_client(service.url).responses.input_tokens.count(model="m", input=QUESTION)
    create_azure_client(service.url).embeddings.create(model="m", input=QUESTION)
    create_anthropic_client(service.url).messages.count_tokens(model="m", messages=[])
    create_gemini_client(service.url).models.count_tokens(model="m", contents=QUESTION)
    create_gemini_client(service.url).models.embed_content(model="m", contents=QUESTION)
    create_ollama_client(service.url).embed("m", QUESTION)
    create_ollama_client(service.url).list()
    create_ollama_client(service.url).show("m")
    assert len(provider.received) == 9 and service.http.head("/").status_code == 200


def test_method_override_parameter_is_not_forwarded(service, provider):
    service.http.get("/v1beta/models?pageSize=2&$httpMethod=POST")
    assert provider.received[0].query == "pageSize=2"


def test_compaction_removes_blocked_last_turn_and_returns_unscanned_response(refusing_service, provider):
    async def send_input_as_output(request):
        return JSONResponse({"object": "response.compaction", "output": (await request.json())["input"]})

    provider.response_handler = send_input_as_output
    responses = create_openai_client(refusing_service.url).responses
    turns = [{"role": "user", "content": f"My order is {CANARY}."}, {"role": "user", "content": ATTACK}]
    assert [item.content for item in responses.compact(model="m", input=turns).output] == [
        turns[0]["content"],
        "[removed]",
    ]
    with pytest.raises(openai.BadRequestError):
        responses.compact(model="m", input=QUESTION, instructions=ATTACK)


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_compressed_body_is_checked_within_size_limit(start_service, provider, encoding):
    def post_data(data):
        headers = {"content-type": "application/json", "content-encoding": encoding}
        return start_service(max_body_bytes=10_000).http.post("/v1/responses", content=data, headers=headers)

    harmless, attack, oversized = (
        COMPRESSORS[encoding](json.dumps({"model": "m", "input": text}).encode())
        for text in (QUESTION, ATTACK, " " * 5_000_000)
    )
    responses = map(post_data, [harmless, attack, oversized, harmless[:-3], harmless + attack])
    assert [response.status_code for response in responses] == [200, 400, 413, 400, 400]
    [request] = provider.received
    assert request.body["input"] == QUESTION and "content-encoding" not in request.headers


def test_websocket_returns_426(service):
    with pytest.raises(InvalidStatus, match="426"):
        connect(service.url.replace("http", "ws") + "/v1/responses", proxy=None)


def test_closed_route_error_omits_open_routes_hint(service):
    response = service.http.post("/v1/v1/chat/completions", json={})
    assert response.status_code == 403 and "open_routes" not in response.text
