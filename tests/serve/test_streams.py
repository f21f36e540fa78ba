"""Upstream streams that are mislabeled, truncated or malformed."""

import json

import anthropic
import openai
import pytest
from starlette.responses import Response

from tests.serve.clients import send_anthropic_request, send_chat_request, send_responses_request
from tests.serve.servers import (
    QUESTION,
    build_chat_reply,
    build_messages_reply,
    build_responses_reply,
    encode_sse_event,
)

CANARY = "zq-7741-heron"
API_ERRORS = (openai.APIError, anthropic.APIError)
parametrize_apis = pytest.mark.parametrize(
    ("send_request", "build_reply"),
    [
        (send_chat_request, build_chat_reply),
        (send_responses_request, build_responses_reply),
        (send_anthropic_request, build_messages_reply),
    ],
)
parametrize_canaries = pytest.mark.parametrize("canaries", [[], [CANARY]], ids=["unscanned", "scanned"])


def set_upstream_body(provider, body, content_type="text/event-stream"):
    async def send_body(request):
        return Response(body, media_type=content_type)

    provider.response_handler = send_body


def build_stream(build_reply, deltas):
    return [*map(encode_sse_event, build_reply({"model": "m"}, deltas, None)[1])]


@parametrize_apis
@pytest.mark.parametrize("prefix", ["", "\ufeff"], ids=["plain", "bom"])
@pytest.mark.parametrize("content_type", ["text/plain", "application/json", None, "text/event-stream; charset=utf-16"])
def test_stream_is_scanned_regardless_of_content_type(
    start_service, provider, send_request, build_reply, content_type, prefix
):
    url = start_service(canaries=[CANARY]).url
    set_upstream_body(provider, prefix + "".join(build_stream(build_reply, ["zq-77", "41-heron"])), content_type)
    result = send_request(url, QUESTION, stream=True)
    assert result.is_filtered and "zq" not in result.text
    set_upstream_body(provider, prefix + "".join(build_stream(build_reply, ["Par", "is."])), content_type)
    assert send_request(url, QUESTION, stream=True).text == "Paris."


@pytest.mark.parametrize("line_prefix", ["", "data: "], ids=["ndjson", "sse"])
def test_unrequested_stream_is_scanned(start_service, provider, line_prefix):
    events = build_chat_reply({"model": "m"}, ["zq-77", "41-heron"], None)[1][:-1]
    set_upstream_body(provider, "\n\n".join(line_prefix + json.dumps(event) for event in events), "application/json")
    assert send_chat_request(start_service(canaries=[CANARY]).url, QUESTION, stream=False).is_filtered


@parametrize_apis
@parametrize_canaries
@pytest.mark.parametrize(("event_count", "suffix"), [(0, ""), (3, ""), (3, 'data: {"cho')])
def test_truncated_stream_ends_with_error_event(
    start_service, provider, send_request, build_reply, canaries, event_count, suffix
):
    set_upstream_body(provider, "".join(build_stream(build_reply, ["Paris ", "is ", "big."])[:event_count]) + suffix)
    with pytest.raises(API_ERRORS, match="IncompleteStreamError"):
        send_request(start_service(canaries=canaries).url, QUESTION, stream=True)


@parametrize_canaries
@pytest.mark.parametrize("terminator", ["", "data: [DONE]"])
def test_finished_chat_stream_is_accepted_without_done_event(start_service, provider, canaries, terminator):
    set_upstream_body(provider, "".join(build_stream(build_chat_reply, ["Order ", "zq"])[:-1]) + terminator)
    assert send_chat_request(start_service(canaries=canaries).url, QUESTION, stream=True).text == "Order zq"


@parametrize_canaries
@pytest.mark.parametrize("choices", [[None], "text", 7, [{"index": []}]])
def test_malformed_event_ends_stream_with_error_event(start_service, provider, canaries, choices):
    first_event, *other_events = build_stream(build_chat_reply, ["Paris."])
    set_upstream_body(provider, "".join([first_event, encode_sse_event({"choices": choices}), *other_events]))
    with pytest.raises(openai.APIError, match="MalformedEventError"):
        send_chat_request(start_service(canaries=canaries).url, QUESTION, stream=True)


def test_upstream_error_event_is_forwarded_without_second_error(service, provider):
    error_event = encode_sse_event({"error": {"message": "overloaded"}})
    set_upstream_body(provider, error_event)
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": QUESTION}]}
    assert service.http.post("/v1/chat/completions", json=body).text == error_event
