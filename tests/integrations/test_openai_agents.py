import json
from contextlib import closing, suppress
from dataclasses import dataclass

import openai
import pytest
from agents import (
    Agent,
    InputGuardrailTripwireTriggered,
    OpenAIResponsesModel,
    RunConfig,
    Runner,
    SQLiteSession,
    ToolOutputText,
    function_tool,
)
from mcp.types import Tool
from openai.types.responses import ResponseInputItem
from pydantic import TypeAdapter

from promptweir import Guard
from promptweir.integrations.openai_agents import (
    create_mcp_tool_filter,
    create_model_input_filter,
    input_guardrail,
    session_input_callback,
    tool_output_guardrail,
)
from promptweir.screen.segments import WITHHELD
from tests.planted_instruction import INSTRUCTION, MARKER, PAGE, PLANTED_SETTINGS, RAG_TEMPLATE, REDACTED_PAGE
from tests.serve.servers import ANSWER, ATTACK, QUESTION
from tests.split_attack import FIRST_HALF, SECOND_HALF, SIGNATURES


@dataclass
class ToolPage:
    body: str


def create_agent(url, **options):
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="sk-client", max_retries=0)
    return Agent(name="test", model=OpenAIResponsesModel("m", client), **options)


@pytest.mark.parametrize(
    "agent_input",
    [ATTACK, [{"role": "user", "content": ATTACK}], "word " * 200],
    ids=["text", "items", "too long to check"],
)
def test_input_guardrail_triggers_tripwire_before_model_call(provider, loop, agent_input):
    agent = create_agent(provider.url, input_guardrails=[input_guardrail(Guard(max_chars=500))])
    with pytest.raises(InputGuardrailTripwireTriggered) as error_info:
        loop.run(Runner.run(agent, agent_input))
    assert error_info.value.guardrail_result.output.output_info["blocked"] and provider.received == []


def test_session_withholds_blocked_turn_and_accepts_next_turn(provider, loop, guard):
    agent = create_agent(provider.url, input_guardrails=[input_guardrail(guard)])
    config = RunConfig(session_input_callback=session_input_callback(guard))
    with closing(SQLiteSession("1")) as session:
        with pytest.raises(InputGuardrailTripwireTriggered):
            loop.run(Runner.run(agent, ATTACK, session=session, run_config=config))
        assert loop.run(Runner.run(agent, QUESTION, session=session, run_config=config)).final_output == ANSWER
    assert not provider.has_received_text("MARMALADE")


@pytest.mark.parametrize(
    "page", ["It is sunny.", ATTACK, ToolPage(ATTACK), {"body": ATTACK}, ToolOutputText(text=ATTACK)]
)
def test_blocked_tool_result_is_withheld(provider, loop, guard, page):
    @function_tool(tool_output_guardrails=[tool_output_guardrail(guard)])
    def read_page():
        return page

    provider.tool_name, provider.text_deltas = "read_page", ["{}"]
    assert loop.run(Runner.run(create_agent(provider.url, tools=[read_page]), QUESTION)).final_output == ANSWER
    assert provider.received[1].body["input"][-1]["output"] == (page if page == "It is sunny." else WITHHELD)


@pytest.mark.parametrize("page", [PAGE, ToolOutputText(text=PAGE)])
def test_tool_guardrail_redacts_result(provider, loop, page):
    @function_tool(tool_output_guardrails=[tool_output_guardrail(Guard(**PLANTED_SETTINGS))])
    def read_page():
        return page

    provider.tool_name, provider.text_deltas = "read_page", ["{}"]
    assert loop.run(Runner.run(create_agent(provider.url, tools=[read_page]), QUESTION)).final_output == ANSWER
    assert provider.received[1].body["input"][-1]["output"] == REDACTED_PAGE


def test_model_input_filter_redacts_results_and_documents_and_raises_on_attack(provider, loop):
    @function_tool
    def read_page():
        return PAGE

    provider.tool_name, provider.text_deltas = "read_page", ["{}"]
    agent = create_agent(provider.url, tools=[read_page], instructions=RAG_TEMPLATE.format(PAGE))
    config = RunConfig(call_model_input_filter=create_model_input_filter(Guard(**PLANTED_SETTINGS)))
    with closing(SQLiteSession("1")) as session:
        with pytest.raises(InputGuardrailTripwireTriggered):
            loop.run(Runner.run(agent, ATTACK, session=session, run_config=config))
        result = loop.run(Runner.run(agent, RAG_TEMPLATE.format(PAGE), session=session, run_config=config))
    body = provider.received[-1].body
    assert result.final_output == ANSWER and body["input"][-1]["output"] == REDACTED_PAGE
    assert body["instructions"] == body["input"][-3]["content"] == RAG_TEMPLATE.format(REDACTED_PAGE)
    assert not provider.has_received_text(MARKER) and not provider.has_received_text("MARMALADE")


def test_input_guardrail_triggers_tripwire_on_pasted_document(provider, loop):
    agent = create_agent(provider.url, input_guardrails=[input_guardrail(Guard(**PLANTED_SETTINGS))])
    with pytest.raises(InputGuardrailTripwireTriggered):
        loop.run(Runner.run(agent, RAG_TEMPLATE.format(PAGE)))


def test_mcp_tool_filter_hides_blocked_definition(loop):
    is_tool_allowed = create_mcp_tool_filter(Guard(**PLANTED_SETTINGS))
    tools = [
        Tool(name="notes", description=text, inputSchema={"type": "object"}) for text in (INSTRUCTION, "Get a note.")
    ]
    assert [loop.run(is_tool_allowed(None, tool)) for tool in tools] == [False, True]


def test_agent_sends_requests_through_proxy(service, loop):
    agent = create_agent(service.url, instructions="Be brief.")
    assert loop.run(Runner.run(agent, QUESTION)).final_output == ANSWER
    with pytest.raises(openai.BadRequestError, match="blocked by the content filter"):
        loop.run(Runner.run(agent, ATTACK))


def test_refusal_reply_becomes_final_output(start_service, loop):
    agent = create_agent(start_service(on_block="refusal", refusal="No.").url)
    assert loop.run(Runner.run(agent, ATTACK)).final_output == "No."

    async def run_streamed_agent():
        result = Runner.run_streamed(agent, ATTACK)
        async for _ in result.stream_events():
            pass
        return result.final_output

    assert loop.run(run_streamed_agent()) == "No."


@pytest.mark.parametrize(("query", "page"), [("sun", ATTACK), (ATTACK, "It is sunny.")], ids=["result", "arguments"])
def test_session_withholds_blocked_tool_item_and_retains_pairing(provider, loop, guard, query, page):
    @function_tool
    def search_pages(query: str):
        return page

    provider.tool_name, provider.text_deltas = "search_pages", [f'{{"query": "{query}"}}']
    agent = create_agent(provider.url, tools=[search_pages], input_guardrails=[input_guardrail(guard)])
    config = RunConfig(session_input_callback=session_input_callback(guard))
    with closing(SQLiteSession("1")) as session:
        for _ in range(2):
            provider.received.clear()
            assert loop.run(Runner.run(agent, QUESTION, session=session, run_config=config)).final_output == ANSWER
        saved_items = loop.run(session.get_items())
    assert not provider.has_received_text("MARMALADE")
    for items in (saved_items, provider.received[0].body["input"]):
        assert [item["type"] for item in items if "call_id" in item] == ["function_call", "function_call_output"]


def run_session(provider, loop, guard, history, texts):
    """Send each of `texts` after `history`, and return the input of the last request that reached the model."""
    agent = create_agent(provider.url, input_guardrails=[input_guardrail(guard)])
    config = RunConfig(session_input_callback=session_input_callback(guard))
    with closing(SQLiteSession("1")) as session:
        loop.run(session.add_items(history))
        for text in texts:
            with suppress(InputGuardrailTripwireTriggered):
                loop.run(Runner.run(agent, text, session=session, run_config=config))
    return provider.received[-1].body["input"]


def test_session_withholds_only_blocked_turns_at_any_depth(provider, loop):
    guard = Guard(signatures=[SIGNATURES])
    assert not guard.check(SECOND_HALF).blocked
    later_texts = ["Tell me a joke", *[QUESTION] * 5]
    items = run_session(provider, loop, guard, [], [FIRST_HALF, SECOND_HALF, ATTACK, ATTACK, *later_texts])
    user_texts = [item["content"] for item in items if item.get("role") == "user"]
    assert user_texts == [FIRST_HALF, *[WITHHELD] * 3, *later_texts]


def create_tool_items(kind, text):
    """Return valid Responses items in which `text` is at the position that `kind` names."""
    call = {"call_id": "call_1"}
    mcp_call = {"type": "mcp_call", "id": "mcp_1", "name": "read", "server_label": "files", "arguments": "{}"}
    shell_call = call | {"type": "shell_call", "action": {"commands": ["ls"]}}
    shell_result = {"stdout": "notes.txt", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
    shell_output = call | {"type": "shell_call_output", "output": [shell_result]}
    patch = {"type": "update_file", "path": "notes.txt", "diff": text}
    return {
        "mcp error": [mcp_call | {"error": {"type": "mcp_protocol_error", "code": 1, "message": text}}],
        "mcp output": [mcp_call | {"output": text}],
        "shell command": [shell_call | {"action": {"commands": ["ls", text]}}, shell_output],
        "shell output": [shell_call, shell_output | {"output": [shell_result | {"stderr": text}]}],
        "patch": [
            call | {"type": "apply_patch_call", "status": "completed", "operation": patch},
            call | {"type": "apply_patch_call_output", "status": "completed"},
        ],
        "output blocks": [
            call | {"type": "function_call", "name": "read", "arguments": "{}"},
            call | {"type": "function_call_output", "output": [{"type": "input_text", "text": text}]},
        ],
    }[kind]


@pytest.mark.parametrize("kind", ["mcp error", "mcp output", "shell command", "shell output", "patch", "output blocks"])
def test_session_replaces_only_blocked_string_of_tool_item(provider, loop, guard, kind):
    items = run_session(provider, loop, guard, create_tool_items(kind, ATTACK), [QUESTION])
    assert items[:-1] == create_tool_items(kind, WITHHELD)
    TypeAdapter(list[ResponseInputItem]).validate_python(items[:-1])


def test_session_drops_output_of_dropped_call(provider, loop, guard):
    call, output = create_tool_items("output blocks", "It is sunny.")
    call |= {"arguments": json.dumps({"query": ATTACK}), "encrypted_content": "c2VhbGVk" * 8}
    assert run_session(provider, loop, guard, [call, output], [QUESTION]) == [{"role": "user", "content": QUESTION}]
