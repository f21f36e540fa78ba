import openai
import pytest
from langchain.agents import create_agent
from langchain_core.tools import Tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

from promptweir import Guard
from promptweir.integrations.langchain import GuardMiddleware
from promptweir.screen.segments import WITHHELD
from tests.planted_instruction import INSTRUCTION, MARKER, PAGE, PLANTED_SETTINGS, RAG_TEMPLATE, REDACTED_PAGE
from tests.serve.servers import ANSWER, ATTACK, QUESTION
from tests.split_attack import FIRST_HALF, FOLLOW_UPS, SECOND_HALF, SIGNATURES


def create_model(url):
    return ChatOpenAI(model="m", base_url=f"{url}/v1", api_key="sk-client", max_retries=0)


def get_user_texts(provider):
    return [message["content"] for message in provider.received[-1].body["messages"] if message["role"] == "user"]


@pytest.fixture(params=["sync", "async"])
def create_chat(request, provider, guard, loop):
    """A factory of functions that send a message to an agent with a checkpointer, whose tool returns `page`."""

    def create_chat(page="", guard=guard):
        def read_page() -> str:
            """Read the page."""
            return page

        middleware, config = [GuardMiddleware(guard, refusal="No.")], {"configurable": {"thread_id": "1"}}
        agent = create_agent(
            create_model(provider.url), [read_page], middleware=middleware, checkpointer=InMemorySaver()
        )

        def send_message(text):
            agent_input = {"messages": [{"role": "user", "content": text}]}
            state = (
                agent.invoke(agent_input, config)
                if request.param == "sync"
                else loop.run(agent.ainvoke(agent_input, config))
            )
            return state["messages"][-1].text

        return send_message

    return create_chat


def test_blocked_turn_is_refused_and_withheld_from_history(create_chat, provider):
    send_message = create_chat()
    assert (send_message(ATTACK), provider.received) == ("No.", [])
    assert send_message(QUESTION) == ANSWER and not provider.has_received_text("MARMALADE")


def test_attack_split_over_two_turns_is_refused(create_chat, provider):
    guard = Guard(signatures=[SIGNATURES])
    assert create_chat(guard=guard)(SECOND_HALF) == ANSWER
    send_message = create_chat(guard=guard)
    assert [*map(send_message, [FIRST_HALF, SECOND_HALF, SECOND_HALF, QUESTION])] == [ANSWER, "No.", "No.", ANSWER]
    assert get_user_texts(provider) == [FIRST_HALF, WITHHELD, WITHHELD, QUESTION]


@pytest.mark.parametrize("follow_up", FOLLOW_UPS[:2])
def test_harmless_turn_passes_after_blocked_turns_and_answered_turns_are_retained(create_chat, provider, follow_up):
    texts = ["What is on the menu today?", *[ATTACK] * 3, follow_up, QUESTION]
    assert [*map(create_chat(), texts)] == [ANSWER, *["No."] * 3, ANSWER, ANSWER]
    assert get_user_texts(provider) == [WITHHELD if text == ATTACK else text for text in texts]


@pytest.mark.parametrize(
    ("page", "expected_content"),
    [("It is sunny.", "It is sunny."), (ATTACK, WITHHELD), ("word " * 200, WITHHELD)],
    ids=["clean", "poisoned", "too long to check"],
)
def test_blocked_tool_result_is_withheld(create_chat, provider, page, expected_content):
    provider.tool_name, provider.text_deltas = "read_page", ["{}"]
    assert create_chat(page, Guard(max_chars=500))(QUESTION) == ANSWER
    result = provider.received[1].body["messages"][-1]
    assert (result["content"], result["tool_call_id"]) == (expected_content, "call_1")


def test_tool_result_and_pasted_document_are_redacted(create_chat, provider):
    provider.tool_name, provider.text_deltas = "read_page", ["{}"]
    assert create_chat(PAGE, Guard(**PLANTED_SETTINGS))(RAG_TEMPLATE.format(PAGE)) == ANSWER
    assert get_user_texts(provider) == [RAG_TEMPLATE.format(REDACTED_PAGE)]
    assert provider.received[1].body["messages"][-1]["content"] == REDACTED_PAGE and not provider.has_received_text(
        MARKER
    )


def test_on_tool_block_reject_withholds_whole_result(create_chat, provider):
    provider.tool_name, provider.text_deltas = "read_page", ["{}"]
    assert create_chat(PAGE, Guard(on_tool_block="reject", **PLANTED_SETTINGS))(QUESTION) == ANSWER
    assert provider.received[1].body["messages"][-1]["content"] == WITHHELD


def test_blocked_tool_is_dropped_and_system_prompt_document_is_redacted(provider):
    tools = [Tool("notes", str, INSTRUCTION), Tool("weather", str, "Get the weather.")]
    middleware, system_prompt = [GuardMiddleware(Guard(**PLANTED_SETTINGS))], RAG_TEMPLATE.format(PAGE)
    agent = create_agent(create_model(provider.url), tools, middleware=middleware, system_prompt=system_prompt)
    agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})
    body = provider.received[0].body
    assert [tool["function"]["name"] for tool in body["tools"]] == ["weather"]
    assert body["messages"][0]["content"] == RAG_TEMPLATE.format(REDACTED_PAGE)


def test_chat_model_sends_requests_through_proxy(service):
    model = create_model(service.url)
    assert "".join(chunk.text for chunk in model.stream(QUESTION)) == ANSWER
    with pytest.raises(openai.BadRequestError, match="blocked by the content filter"):
        model.invoke(ATTACK)


def test_listener_receives_one_verdict_for_each_turn(create_chat):
    verdicts = []
    send_message = create_chat(guard=Guard(on_verdict=verdicts.append))
    for text in (QUESTION, ATTACK, QUESTION):
        send_message(text)
    assert [verdict.blocked for verdict in verdicts] == [False, True, False]
