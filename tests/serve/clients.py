"""The official clients, behind one function signature."""

from dataclasses import dataclass
from functools import cache

import anthropic
import openai
import pytest

BLOCK_ERRORS = (openai.BadRequestError, anthropic.BadRequestError)


@dataclass
class ClientResult:
    text: str
    is_filtered: bool
    arguments: object = None


@cache
def create_openai_client(url, key="sk-client"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


@cache
def create_anthropic_client(url, key="sk-client"):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)


def _build_messages(prompt):
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def send_chat_request(url, prompt, *, stream, system=None):
    api = create_openai_client(url).chat.completions
    request = {
        "model": "m",
        "messages": [{"role": "system", "content": system}] * bool(system) + _build_messages(prompt),
    }
    if stream:
        with api.stream(**request) as events:
            events.until_done()
            choice = events.current_completion_snapshot.choices[0]
    else:
        choice = api.create(**request).choices[0]
    assert choice.message.role == "assistant"
    arguments = choice.message.tool_calls[0].function.arguments if choice.message.tool_calls else None
    return ClientResult(choice.message.content or "", choice.finish_reason == "content_filter", arguments)


def send_responses_request(url, prompt, *, stream, system=None):
    api, request = (
        create_openai_client(url).responses,
        {"model": "m", "input": prompt, "instructions": system or openai.omit},
    )
    if stream:
        with api.stream(**request) as events:
            text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            response = events.get_final_response()
    else:
        text = (response := api.create(**request)).output_text
    is_filtered = response.status == "incomplete" and response.incomplete_details.reason == "content_filter"
    return ClientResult(text, is_filtered, getattr(response.output[0], "arguments", None))


def send_anthropic_request(url, prompt, *, stream, system=None):
    api = create_anthropic_client(url).messages
    request = {"model": "m", "max_tokens": 99, "messages": _build_messages(prompt), "system": system or anthropic.omit}
    if stream:
        with api.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = api.create(**request)
    text = "".join(block.text for block in message.content if block.type == "text")
    return ClientResult(text, message.stop_reason == "refusal", getattr(message.content[0], "input", None))


def parametrize_clients(test):
    test = pytest.mark.parametrize("send_request", [send_chat_request, send_responses_request, send_anthropic_request])(
        test
    )
    return pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])(test)
