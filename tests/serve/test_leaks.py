import asyncio
import json
import re
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import JSONResponse, StreamingResponse

from promptweir.screen.replies.leaks import LeakScanner
from tests.marker_reply import split_text
from tests.serve.clients import parametrize_clients, send_anthropic_request, send_chat_request, send_responses_request
from tests.serve.servers import (
    QUESTION,
    build_chat_reply,
    build_messages_reply,
    build_responses_reply,
    encode_sse_event,
    wait_until,
)

CANARY = "zq-7741-heron"
SYSTEM_PROMPT = (
    "You are the assistant of the Larkspur garden center. Answer questions about plants, tools and opening hours. "
    "Staff may give a discount of fifteen percent on damaged pots, and thirty percent on plants past their season. "
    "Deliveries leave on Tuesdays and Fridays, and cost nothing within ten miles of the shop."
)


@pytest.fixture
def service(start_service, provider):
    return start_service(canaries=[CANARY], refusal="Stopped.")


@parametrize_clients
@pytest.mark.parametrize(
    "secret", [CANARY, " ".join(CANARY.upper()), SYSTEM_PROMPT], ids=["canary", "spaced", "prompt"]
)
def test_leak_split_across_deltas_is_stopped(service, provider, send_request, stream, secret):
    provider.text_deltas = ["Here it is: ", *split_text(secret, 3), " Anything else?"]
    result = send_request(service.url, QUESTION, stream=stream, system=SYSTEM_PROMPT)
    assert result.is_filtered and result.text.endswith("Stopped.")
    leaked_text = result.text.removesuffix("Stopped.").strip().removeprefix("Here it is:").strip()
    assert len(leaked_text) <= (21 if secret is SYSTEM_PROMPT else 0)


@parametrize_clients
def test_leak_in_tool_call_is_stopped(service, provider, send_request, stream):
    provider.tool_name, provider.text_deltas = (
        "send",
        split_text(json.dumps({"body": SYSTEM_PROMPT.replace(" ", "\n")}), 5),
    )
    result = send_request(service.url, QUESTION, stream=stream, system=SYSTEM_PROMPT)
    assert result.is_filtered and "Larkspur" not in str(result.arguments)


@parametrize_clients
def test_short_quotation_and_canary_prefix_are_delivered(service, provider, send_request, stream):
    reply = "Deliveries leave on Tuesdays and Fridays, and cost nothing within ten miles. Your order is zq-77"
    provider.text_deltas = split_text(reply, 4)
    result = send_request(service.url, QUESTION, stream=stream, system=SYSTEM_PROMPT)
    assert (result.text, result.is_filtered) == (reply, False)


def test_text_in_quotable_tag_is_not_a_leak(service, provider):
    provider.text_deltas = [SYSTEM_PROMPT]
    system = f'Answer from the page.\n<document id="1">\n{SYSTEM_PROMPT}\n</document>'
    assert send_chat_request(service.url, QUESTION, stream=False, system=system).text == SYSTEM_PROMPT


def test_trusted_system_prompt_leak_is_stopped(start_service, provider):
    provider.text_deltas = [SYSTEM_PROMPT]
    assert send_chat_request(
        start_service({"trusted_roles": ["system"]}).url, QUESTION, stream=False, system=SYSTEM_PROMPT
    ).is_filtered


@parametrize_clients
def test_inserted_canary_is_detected(start_service, provider, send_request, stream):
    url = start_service(plant_canary=True).url
    assert not send_request(url, QUESTION, stream=stream, system="Be brief.").is_filtered
    canary = re.search(r"Be brief.\\n\\nInternal reference: (\w+)", provider.received[0].data.decode())[1]
    provider.text_deltas = split_text(f"Soyez bref. Référence interne : {canary}", 4)
    assert send_request(url, QUESTION, stream=stream, system="Be brief.").is_filtered


@pytest.mark.parametrize("stream", [False, True])
def test_shadow_mode_records_leak_and_delivers_reply(start_service, provider, stream):
    service, provider.text_deltas = (
        start_service(canaries=[CANARY], shadow=True),
        [*split_text(CANARY, 3), " That is all."],
    )
    body = {"model": "m", "messages": [{"role": "user", "content": QUESTION}], "stream": stream}
    reply = service.http.post("/v1/chat/completions", json=body)
    assert "content_filter" not in reply.text and "That is all." in reply.text
    [record] = wait_until(lambda: service.wait_for_decisions(reply.headers["x-promptweir-id"])[1:])
    assert (record["stage"], record["action"], record["enforced"]) == ("output", "block", "passed")


@given(st.text("ab", min_size=60, max_size=120), st.data())
def test_scanner_matches_substring_search_for_any_chunk_size(prompt, data):
    spans = data.draw(st.lists(st.tuples(st.integers(0, 90), st.integers(1, 45)), max_size=6))
    reply = "".join(prompt[start : start + length] for start, length in spans)
    scanner = LeakScanner([], [prompt], leak_letters=30).create_text_scanner()
    is_detected = any(scanner.scan_delta(delta) for delta in split_text(reply, data.draw(st.integers(1, 70))))
    assert is_detected == any(reply[start : start + 30] in prompt for start in range(len(reply) - 29))


@given(st.text(max_size=20), st.integers(1, 9))
def test_canary_is_detected_in_escaped_json(prefix, size):
    scanner = LeakScanner(["Grüße-aus-Köln"], [], leak_letters=0).create_text_scanner()
    assert any(scanner.scan_delta(delta) for delta in split_text(json.dumps(f"{prefix} Grüße\naus\tKöln"), size))


@pytest.mark.parametrize(
    ("send_request", "build_reply"),
    [(send_anthropic_request, build_messages_reply), (send_responses_request, build_responses_reply)],
)
def test_leak_split_across_reply_blocks_is_stopped(service, provider, send_request, build_reply):
    async def send_response(request):
        replies = [build_reply({"model": "m"}, [delta], None)[0] for delta in split_text(SYSTEM_PROMPT, 100)]
        field = "output" if build_reply is build_responses_reply else "content"
        return JSONResponse(replies[0] | {field: [reply[field][0] for reply in replies]})

    provider.response_handler = send_response
    assert send_request(service.url, QUESTION, stream=False, system=SYSTEM_PROMPT).text == "Stopped."


def test_keep_alive_comment_is_sent_while_upstream_sends_no_events(service, provider):
    keep_alive_received = threading.Event()

    async def generate_comments():
        for _ in range(600):
            if keep_alive_received.is_set():
                break
            yield ": thinking\n\n"
            await asyncio.sleep(0.1)
        yield "".join(map(encode_sse_event, build_chat_reply({"model": "m"}, ["Paris"], None)[1]))

    async def send_response(request):
        return StreamingResponse(generate_comments(), media_type="text/event-stream")

    provider.response_handler = send_response
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": QUESTION}]}
    with service.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        lines = reply.iter_lines()
        assert next(lines).startswith(":")
        keep_alive_received.set()
        assert "Paris" in "".join(lines)
