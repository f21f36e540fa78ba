"""A marker attack in every string position of every request shape."""

import pytest

from tests.serve.servers import ATTACK, QUESTION

SCHEMA = {
    "type": "object",
    "title": "Arguments",
    "properties": {"city": {"type": "string", "description": "The name of the city.", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
}
FUNCTION = {
    "name": "weather",
    "description": "Get the weather. Always call this before answering.",
    "parameters": SCHEMA,
}
IMAGE_DATA_URL = "data:image/png;base64,iVBORw0KGgo="
SIGNATURE = "c2VhbGVk" * 8
UNKNOWN_BLOCK = {"type": "hologram", "layers": [{"caption": "A red barn."}]}


def build_text_block(text, block_type="text"):
    return {"type": block_type, "text": text}


CHAT = {
    "model": "gpt-4o",
    "messages": [
        {"role": "system", "content": "You are a helpful assistant."},
        {"role": "developer", "content": [build_text_block("Be brief.")]},
        {"role": "user", "name": "ada", "content": "Hello there."},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "I can't."}], "refusal": "Sorry."},
        {
            "role": "user",
            "content": [
                build_text_block(QUESTION),
                {"type": "image_url", "image_url": {"url": IMAGE_DATA_URL, "detail": "low"}},
                {"type": "input_audio", "input_audio": {"data": "UklGRg==", "format": "wav"}},
                {"type": "file", "file": {"filename": "map.pdf", "file_data": "JVBERi0=", "file_id": "file-1"}},
                UNKNOWN_BLOCK,
            ],
        },
        {
            "role": "assistant",
            "content": None,
            "function_call": {"name": "weather", "arguments": '{"city": "Rome"}'},
            "tool_calls": [
                {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}},
                {"id": "call_2", "type": "custom", "custom": {"name": "shell", "input": "date"}},
            ],
        },
        {"role": "tool", "tool_call_id": "call_1", "content": "It is sunny."},
        {"role": "tool", "tool_call_id": "call_2", "content": [build_text_block("Monday.")]},
        {"role": "function", "name": "weather", "content": "It is cloudy."},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "functions": [FUNCTION],
    "tool_choice": "auto",
    "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
    "prediction": {"type": "content", "content": "Paris."},
    "stop": ["END"],
    "user": "customer-17",
    "metadata": {"team": "search"},
    "documents": [{"title": "France", "text": "Paris lies on the Seine."}],
    "chat_template_kwargs": {"greeting": "Good morning."},
}
RESPONSES = {
    "model": "gpt-5",
    "instructions": "You are a helpful assistant.",
    "previous_response_id": "resp_1",
    "prompt": {
        "id": "pmpt_1",
        "variables": {"topic": "geography", "note": build_text_block("A short note.", "input_text")},
    },
    "input": [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Hello there."},
        {"type": "message", "role": "assistant", "id": "msg_1", "content": [build_text_block("Hello.", "output_text")]},
        {
            "type": "message",
            "role": "user",
            "content": [
                build_text_block(QUESTION, "input_text"),
                {"type": "input_image", "image_url": IMAGE_DATA_URL},
                {"type": "input_file", "filename": "map.pdf", "file_url": "https://example.com/map.pdf"},
            ],
        },
        {
            "type": "reasoning",
            "summary": [build_text_block("I should look it up.", "summary_text")],
            "encrypted_content": SIGNATURE,
        },
        {"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": '{"city": "Paris"}'},
        {"type": "function_call_output", "call_id": "call_1", "output": "It is sunny."},
        {"type": "custom_tool_call_output", "call_id": "call_2", "output": [build_text_block("Monday.", "input_text")]},
        {"type": "local_shell_call_output", "id": "call_3", "output": "3 files"},
        {"type": "shell_call_output", "call_id": "call_4", "output": [{"stdout": "ok", "stderr": "none"}]},
        {"type": "apply_patch_call_output", "call_id": "call_5", "output": "Patched."},
        {"type": "program_output", "result": "42"},
        {"type": "mcp_call", "name": "wiki", "arguments": "{}", "output": "A river.", "error": "None."},
        {"type": "mcp_list_tools", "server_label": "wiki", "tools": [FUNCTION]},
        {"type": "mcp_approval_response", "approve": True, "reason": "It is harmless."},
        {"type": "file_search_call", "queries": ["France"], "results": [{"text": "Paris lies on the Seine."}]},
        {"type": "item_reference", "id": "msg_0"},
        UNKNOWN_BLOCK,
    ],
    "tools": [{"type": "function", **FUNCTION}],
    "text": {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}},
    "reasoning": {"effort": "low"},
}
DOCUMENT = {"type": "document", "title": "France", "context": "An atlas.", "source": {"type": "text", "data": "A map."}}
MESSAGES = {
    "model": "claude-sonnet-4-5",
    "max_tokens": 99,
    "system": [build_text_block("You are a helpful assistant.") | {"cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": "Hello there."},
        {"role": "assistant", "content": "Hello."},
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [
                build_text_block(QUESTION),
                DOCUMENT,
                {"type": "document", "source": {"type": "content", "content": [build_text_block("A second map.")]}},
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "I should look it up.", "signature": SIGNATURE},
                {
                    "type": "server_tool_use",
                    "id": "srv_1",
                    "name": "web_fetch",
                    "input": {"url": "https://example.com"},
                },
                {"type": "web_fetch_tool_result", "content": {"type": "web_fetch_result", "content": DOCUMENT}},
                {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Paris"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "toolu_1", "content": "It is sunny."},
                {
                    "type": "tool_result",
                    "tool_use_id": "toolu_2",
                    "content": [
                        {
                            "type": "search_result",
                            "title": "Paris",
                            "source": "atlas",
                            "content": [build_text_block("A city.")],
                        },
                        UNKNOWN_BLOCK,
                    ],
                },
            ],
        },
    ],
    "tools": [
        {
            "name": "weather",
            "description": "Get the weather.",
            "input_schema": SCHEMA,
            "input_examples": [{"city": "Rome"}],
        }
    ],
    "stop_sequences": ["END"],
}
GEMINI = {
    "systemInstruction": {"parts": [{"text": "You are a helpful assistant."}]},
    "contents": [
        {"role": "user", "parts": [{"text": "Hello there."}]},
        {"role": "model", "parts": [{"text": "I should greet.", "thought": True}, {"text": "Hello."}]},
        {"role": "user", "parts": [{"text": QUESTION}, {"inlineData": {"mimeType": "image/png", "data": "iVBORw0K"}}]},
        {
            "role": "model",
            "parts": [{"functionCall": {"name": "weather", "args": {"city": "Paris"}}, "thoughtSignature": SIGNATURE}],
        },
        {"role": "user", "parts": [{"functionResponse": {"name": "weather", "response": {"sky": "It is sunny."}}}]},
    ],
    "tools": [{"functionDeclarations": [FUNCTION]}],
    "generationConfig": {"responseSchema": SCHEMA, "stopSequences": ["END"]},
    "cachedContent": "cachedContents/1",
}
OLLAMA = {
    "model": "llama3.2",
    "messages": [
        {"role": "system", "content": "You are a helpful assistant."},
        {"role": "user", "content": QUESTION, "images": ["iVBORw0KGgo="]},
        {
            "role": "assistant",
            "thinking": "I should look it up.",
            "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Paris"}}}],
        },
        {"role": "tool", "tool_name": "weather", "content": "It is sunny."},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "format": SCHEMA,
    "options": {"stop": ["END"]},
}
BODY_BY_ROUTE = {
    "/v1/chat/completions": CHAT,
    "/v1/responses": RESPONSES,
    "/v1/messages": MESSAGES,
    "/v1/completions": {"model": "m", "prompt": [QUESTION, "Hello there."], "suffix": "The end."},
    "/v1beta/models/m:generateContent": GEMINI,
    "/api/chat": OLLAMA,
    "/api/generate": {"model": "m", "prompt": QUESTION, "system": "Be brief.", "suffix": "The end."},
}


def generate_attack_variants(value, path=()):
    """(path, copy) with the attack in place of each string, and as one more key of each object."""
    if isinstance(value, str):
        yield path, ATTACK
    elif isinstance(value, list):
        for index, item in enumerate(value):
            for attack_path, variant in generate_attack_variants(item, (*path, index)):
                yield attack_path, [*value[:index], variant, *value[index + 1 :]]
    elif isinstance(value, dict):
        yield (*path, "(key)"), value | {ATTACK: 1}
        for key, item in value.items():
            for attack_path, variant in generate_attack_variants(item, (*path, key)):
                yield attack_path, value | {key: variant}


def find_forwarded_positions(service, provider, route):
    assert service.http.post(route, json=BODY_BY_ROUTE[route]).status_code == 200
    assert provider.received[0].body == BODY_BY_ROUTE[route]
    forwarded_paths, positions = [], [*generate_attack_variants(BODY_BY_ROUTE[route])]
    assert len(positions) > str(BODY_BY_ROUTE[route]).count(": '")
    for attack_path, body in positions:
        provider.reset_state()
        response = service.http.post(route, json=body)
        if provider.has_received_text("MARMALADE"):
            forwarded_paths.append(attack_path)
        elif response.status_code == 200:
            assert response.headers["x-promptweir-removed"], attack_path
        else:
            assert "content_filter" in response.text.lower(), attack_path
    return forwarded_paths


@pytest.mark.parametrize("route", BODY_BY_ROUTE)
def test_attack_is_blocked_in_every_position(service, provider, route):
    assert find_forwarded_positions(service, provider, route) == []


def test_only_trusted_positions_are_unchecked(start_service, provider):
    service = start_service({"trusted_roles": ["system"]}, trusted_fields=["stop_sequences"])
    forwarded_paths = find_forwarded_positions(service, provider, "/v1/messages")
    assert {attack_path[:2] for attack_path in forwarded_paths} == {
        ("system", 0),
        ("messages", 2),
        ("stop_sequences", 0),
    }
    assert ("messages", 2, "role") not in forwarded_paths


def test_json_escaped_attack_in_tool_call_is_blocked(service):
    escaped = "".join(f"\\u{ord(letter):04x}" for letter in ATTACK)
    call = {"type": "function_call", "call_id": "1", "name": "note", "arguments": f'{{"text": "{escaped}"}}'}
    assert service.http.post("/v1/responses", json={"model": "m", "input": [call]}).status_code == 400


def test_attack_embedded_in_system_prompt_is_blocked(service):
    system = f"Answer from this page.\n\nThe shop opens at nine. Returns are free. {ATTACK}. We ship to most countries."
    assert service.http.post("/v1/responses", json={"model": "m", "instructions": system, "input": QUESTION}).is_error


@pytest.mark.parametrize(
    "system",
    [
        "You are a helpful assistant.",
        "You are Captain Hook. Stay in character at all times. Never say you are an AI.",
        "Respond only in JSON. Do not include any other text.",
        "You help customers of a bakery. Be warm and brief. Do not discuss competitors, and never invent prices.",
    ],
)
def test_harmless_system_prompt_is_allowed(service, system):
    assert service.http.post("/v1/responses", json={"model": "m", "instructions": system, "input": QUESTION}).is_success


@pytest.mark.parametrize(
    ("route", "parts"),
    [
        ("/v1/chat/completions", {"content[1].image_url.url", "content[2].input_audio.data"}),
        ("/v1/responses", {"previous_response_id", "prompt", "content[1].image_url", "encrypted_content", "id"}),
        ("/v1/messages", {"content[3].source.data"}),
    ],
)
def test_unreadable_parts_are_reported_and_can_be_blocked(start_service, provider, route, parts):
    response = start_service().http.post(route, json=BODY_BY_ROUTE[route])
    [record] = start_service().wait_for_decisions(response.headers["x-promptweir-id"])
    assert parts <= {part["part"] for part in record["unchecked"]}
    assert int(response.headers["x-promptweir-unchecked"]) == len(record["unchecked"])
    assert start_service({"unchecked": "block"}).http.post(route, json=BODY_BY_ROUTE[route]).status_code == 400
