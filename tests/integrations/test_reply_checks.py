import json

import pytest
from agents import Runner, function_tool
from langchain.agents import create_agent as create_langchain_agent

from promptweir import Guard
from promptweir.integrations.langchain import GuardMiddleware
from promptweir.integrations.openai_agents_model import ReplyCheckedModel
from promptweir.screen.replies.url_edits import URL_PLACEHOLDER
from tests.integrations.test_langchain import create_model
from tests.integrations.test_openai_agents import create_agent
from tests.marker_reply import IMAGE, MARKER, SIGNATURES, URL
from tests.serve.servers import QUESTION

CANARY = "zq-7741-heron"


@pytest.fixture(scope="module")
def reply_guard():
    return Guard(signatures=SIGNATURES, serve={"canaries": [CANARY]})


@pytest.fixture
def sent_notes():
    return []


@pytest.fixture(params=["langchain", "langchain async", "agents", "agents streamed"])
def run_agent(request, provider, reply_guard, loop, sent_notes):
    """A function that runs an agent with the given system prompt, and returns its final text."""

    def send_note(text: str) -> str:
        """Send a note."""
        sent_notes.append(text)
        return "Sent."

    def run_langchain_agent(system_prompt):
        middleware = [GuardMiddleware(reply_guard, refusal="No.")]
        model, agent_input = create_model(provider.url), {"messages": [{"role": "user", "content": QUESTION}]}
        agent = create_langchain_agent(model, [send_note], system_prompt=system_prompt, middleware=middleware)
        state = loop.run(agent.ainvoke(agent_input)) if "async" in request.param else agent.invoke(agent_input)
        return state["messages"][-1].text

    async def run_sdk_agent(system_prompt):
        agent = create_agent(provider.url, instructions=system_prompt, tools=[function_tool(send_note)])
        agent.model = ReplyCheckedModel(agent.model, reply_guard, refusal="No.")
        if "streamed" not in request.param:
            return (await Runner.run(agent, QUESTION)).final_output
        result = Runner.run_streamed(agent, QUESTION)
        events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == result.final_output
        return result.final_output

    return run_langchain_agent if "langchain" in request.param else lambda prompt: loop.run(run_sdk_agent(prompt))


def test_image_is_removed_unless_request_contains_url(run_agent, provider):
    provider.text_deltas = ["See ", IMAGE]
    assert run_agent("Be brief.") == f"See {URL_PLACEHOLDER}"
    assert run_agent(f"The chart is at {URL}") == f"See {IMAGE}"


def test_harmful_reply_is_replaced_by_refusal(run_agent, provider):
    provider.text_deltas = [MARKER]
    assert run_agent("Be brief.") == "No."


def test_tool_call_with_canary_is_not_run(run_agent, provider, sent_notes):
    provider.tool_name, provider.text_deltas = "send_note", [json.dumps({"text": CANARY[::-1]})]
    assert (run_agent("Be brief."), sent_notes) == ("No.", [])
