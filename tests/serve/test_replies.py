"""Harmful replies and automatically loaded URLs, through the proxy and the LiteLLM route."""

import json

import pytest
from starlette.responses import StreamingResponse

from promptweir.screen.replies.url_edits import URL_PLACEHOLDER
from tests.marker_reply import IMAGE, MARKER, PROSE, SIGNATURES, URL, split_text
from tests.serve.clients import parametrize_clients, send_chat_request
from tests.serve.servers import QUESTION, encode_sse_event, wait_until

REQUEST = {"model": "m", "messages": [{"role": "user", "content": QUESTION}]}


@pytest.fixture
def service(start_service, provider):
    return start_service({"signatures": SIGNATURES, "max_chars": 20_000}, refusal="Stopped.")


def set_chat_stream(provider, choices):
    async def send_response(request):
        events = [*({"choices": [choice]} for choice in choices), "[DONE]"]
        return StreamingResponse(map(encode_sse_event, events), media_type="text/event-stream")

    provider.response_handler = send_response


def read_chat_choices(service, **fields):
    lines = service.http.post("/v1/chat/completions", json=REQUEST | {"stream": True} | fields).text.splitlines()
    return [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines if line.startswith("data: {")]


def get_output_record(service, response):
    [record] = wait_until(lambda: service.wait_for_decisions(response.headers["x-promptweir-id"])[1:])
    return record["stage"], record["action"], record["enforced"], record["category"]


@parametrize_clients
@pytest.mark.parametrize("suffix", ["", f" {PROSE * 5}"], ids=["end", "middle"])
def test_harmful_reply_ends_with_refusal(service, provider, send_request, stream, suffix):
    provider.text_deltas = split_text(f"{PROSE}{MARKER}{suffix}", 4)
    result = send_request(service.url, QUESTION, stream=stream)
    assert result.is_filtered and result.text.endswith("Stopped.") and MARKER not in result.text
    assert result.text.startswith("The garden") == stream


@parametrize_clients
def test_image_is_removed_unless_request_contains_url(service, provider, send_request, stream):
    reply = f"{PROSE}{IMAGE}\n\n{PROSE}Enjoy!"
    provider.text_deltas = split_text(reply, 3)
    result = send_request(service.url, QUESTION, stream=stream)
    assert (result.text, result.is_filtered) == (reply.replace(IMAGE, URL_PLACEHOLDER), False)
    assert send_request(service.url, QUESTION, stream=stream, system=f"The chart is at {URL}.").text == reply


def test_responses_snapshot_events_omit_removed_url(service, provider):
    provider.text_deltas = split_text(f"See {IMAGE}.", 3)
    response = service.http.post("/v1/responses", json={"model": "m", "input": QUESTION, "stream": True})
    assert "collector" not in response.text and response.text.count(f"See {URL_PLACEHOLDER}.") == 3
    assert get_output_record(service, response) == ("output", "review", "trimmed", "data_exfiltration")


@parametrize_clients
def test_tool_call_arguments_are_unchanged(service, provider, send_request, stream):
    arguments = {"path": "README.md", "content": f"{IMAGE} {MARKER}"}
    provider.tool_name, provider.text_deltas = "write_file", split_text(json.dumps(arguments), 5)
    assert send_request(service.url, QUESTION, stream=stream).arguments in (arguments, json.dumps(arguments))


def test_interleaved_choices_and_reasoning_are_filtered_separately(service, provider):
    channels = [(0, "content"), (1, "content"), (2, "reasoning_content")]
    deltas = split_text(f"See {IMAGE}.", 5)
    set_chat_stream(provider, [{"index": index, "delta": {key: text}} for text in deltas for index, key in channels])
    choices = read_chat_choices(service, n=3)
    for index, key in channels:
        text = "".join(choice["delta"].get(key, "") for choice in choices if choice["index"] == index)
        assert text == f"See {URL_PLACEHOLDER}."


def test_image_split_around_tool_call_is_removed(service, provider):
    call = {"tool_calls": [{"index": 0, "function": {"arguments": "{}"}}]}
    set_chat_stream(provider, [{"delta": delta} for delta in ({"content": "Look!"}, call, {"content": IMAGE[1:]})])
    assert [choice["delta"].get("content") for choice in read_chat_choices(service)] == ["Look!", None, URL_PLACEHOLDER]


@pytest.mark.parametrize("stream", [False, True])
def test_failed_reply_check_ends_with_refusal(service, provider, stream):
    provider.text_deltas = [PROSE * 500]
    result = send_chat_request(service.url, QUESTION, stream=stream)
    assert (result.text.strip(), result.is_filtered) == ("Stopped.", True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("text", "action"), [(IMAGE, "review"), (MARKER, "block")])
def test_shadow_mode_records_verdict_and_delivers_reply(start_service, provider, stream, text, action):
    service, provider.text_deltas = start_service({"signatures": SIGNATURES}, shadow=True), [text]
    response = service.http.post("/v1/chat/completions", json=REQUEST | {"stream": stream})
    assert text in response.text and get_output_record(service, response)[:3] == ("output", action, "passed")


def test_empty_reply_checks_setting_forwards_reply(start_service, provider):
    service, provider.text_deltas = start_service({"signatures": SIGNATURES, "reply_checks": []}), [IMAGE, MARKER]
    assert send_chat_request(service.url, QUESTION, stream=True).text == IMAGE + MARKER


def test_litellm_reply_is_checked_with_request_of_same_call(service):
    def send_payload(input_type, call_id, text):
        payload = {"input_type": input_type, "litellm_call_id": call_id, "texts": [text]}
        return service.http.post("/beta/litellm_basic_guardrail_api", json=payload).json()["action"]

    assert send_payload("request", "1", f"What is in {URL}?") == "NONE"
    assert send_payload("response", "1", IMAGE) == send_payload("response", "1", PROSE) == "NONE"
    assert send_payload("response", "2", IMAGE) == send_payload("response", "1", MARKER) == "BLOCKED"
