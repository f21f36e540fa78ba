"""Guardrails for the OpenAI Agents SDK. In each, a failed check counts as a block."""

import asyncio
from typing import Any

from agents import (
    Agent,
    GuardrailFunctionOutput,
    InputGuardrail,
    InputGuardrailResult,
    InputGuardrailTripwireTriggered,
    ItemHelpers,
    RunContextWrapper,
    ToolGuardrailFunctionOutput,
    ToolOutputGuardrail,
    ToolOutputGuardrailData,
    TResponseInputItem,
)
from agents.mcp import ToolFilterCallable, ToolFilterContext
from agents.memory import SessionInputCallback
from agents.run import CallModelData, CallModelInputFilter, ModelInputData
from openai.types.responses import ResponseFunctionToolCall

from promptweir.enforcement.attribution import BlockedParts
from promptweir.enforcement.message_filter import (
    check_messages,
    filter_messages,
    is_definition_blocked,
    redact_system_documents,
)
from promptweir.formats.replacement import replace_parts
from promptweir.screen.guard import Guard
from promptweir.screen.segments import WITHHELD

_DUMMY_CALL = ResponseFunctionToolCall(type="function_call", call_id="", name="", arguments="")


def input_guardrail(guard: Guard | None = None) -> InputGuardrail[Any]:
    """For `Agent(input_guardrails=[...])`. The tripwire's `output_info` is the verdict as a dict, without the text."""
    guard = guard or Guard()

    async def check_input(
        context: RunContextWrapper[Any], agent: Agent[Any], agent_input: str | list[TResponseInputItem]
    ) -> GuardrailFunctionOutput:
        verdict = await asyncio.to_thread(check_messages, guard, ItemHelpers.input_to_new_input_list(agent_input))
        return GuardrailFunctionOutput(verdict.to_dict(), tripwire_triggered=verdict.blocked)

    # By default the SDK runs a guardrail in parallel with the model, which then receives the prompt.
    return InputGuardrail(check_input, name="promptweir", run_in_parallel=False)


def tool_output_guardrail(guard: Guard | None = None) -> ToolOutputGuardrail[Any]:
    """For `@function_tool(tool_output_guardrails=[...])`. A blocked result is redacted, and the run continues."""
    guard = guard or Guard()

    async def check_tool_output(data: ToolOutputGuardrailData) -> ToolGuardrailFunctionOutput:
        serialized_output = ItemHelpers.tool_call_output_item(_DUMMY_CALL, data.output)["output"]
        message = {"role": "tool", "name": data.context.tool_name, "content": serialized_output}
        verdict = await asyncio.to_thread(check_messages, guard, [message])
        if verdict.blocked:
            redacted_text = await asyncio.to_thread(_redact_tool_output, guard, message)
            return ToolGuardrailFunctionOutput.reject_content(redacted_text, verdict.to_dict())
        return ToolGuardrailFunctionOutput.allow(verdict.to_dict())

    return ToolOutputGuardrail(check_tool_output, name="promptweir")


def _redact_tool_output(guard: Guard, message: dict[str, Any]) -> str:
    """A guardrail can replace a result only with a string, so the text blocks of a list are joined."""
    if not isinstance(blocks := message["content"], str):
        message = message | {"content": "\n".join(block.get("text", "") for block in blocks)}
    [redacted_message], blocked_parts = filter_messages(guard.copy_without_listener(), [message])
    return WITHHELD if blocked_parts or redacted_message is message else str(redacted_message["content"])


def create_model_input_filter(guard: Guard | None = None) -> CallModelInputFilter:
    """For `RunConfig(call_model_input_filter=...)`. It checks every model call of every agent in the run.

    Tool results and pasted documents are redacted, and blocked history is withheld. A blocked latest user turn raises
    `InputGuardrailTripwireTriggered`.
    """
    guard = guard or Guard()

    def filter_input(model_input: ModelInputData) -> ModelInputData:
        items: list[Any] = model_input.input
        items, blocked_parts = filter_messages(guard, items, join_all_turns=True, text_type="input_text")
        user_index = max((index for index, item in enumerate(items) if item.get("role") == "user"), default=0)
        if verdicts := [verdict for part, verdict in blocked_parts.items() if part.message == user_index]:
            output = GuardrailFunctionOutput(verdicts[0].to_dict(), tripwire_triggered=True)
            raise InputGuardrailTripwireTriggered(InputGuardrailResult(input_guardrail(guard), output))
        instructions = redact_system_documents(guard, model_input.instructions)
        return ModelInputData([*_withhold_parts(items, blocked_parts).values()], instructions)

    async def filter_model_call(data: CallModelData[Any]) -> ModelInputData:
        return await asyncio.to_thread(filter_input, data.model_data)

    return filter_model_call


def create_mcp_tool_filter(guard: Guard | None = None) -> ToolFilterCallable:
    """For an MCP server's `tool_filter=...`. It hides each tool whose definition is blocked."""
    guard = guard or Guard()

    async def is_tool_allowed(context: ToolFilterContext, tool: Any) -> bool:
        return not await asyncio.to_thread(is_definition_blocked, guard, tool.model_dump(mode="json"))

    return is_tool_allowed


def session_input_callback(guard: Guard | None = None) -> SessionInputCallback:
    """For `RunConfig(session_input_callback=...)`. Withholds the blocked strings of a session from the model.

    The SDK saves a turn even if it trips a guardrail. Without this callback, it would trip on every later turn.
    """
    guard = guard or Guard()

    async def merge_items(history: list[Any], new_items: list[TResponseInputItem]) -> list[TResponseInputItem]:
        return await asyncio.to_thread(_filter_history, guard, history) + new_items

    return merge_items


def _withhold_parts(items: list[Any], blocked_parts: BlockedParts) -> dict[int, Any]:
    return replace_parts(items, dict.fromkeys(blocked_parts, WITHHELD), placeholder=WITHHELD, text_type="input_text")


def _filter_history(guard: Guard, history: list[Any]) -> list[TResponseInputItem]:
    # A session retains its blocked turns, so a split attack must be found at any depth.
    retained_items = _withhold_parts(
        *filter_messages(guard, history, join_all_turns=True, notify_allowed=False, text_type="input_text")
    )
    for index, item in retained_items.items():
        if item is not history[index]:  # the original is mutated, because the SDK would save a copy as new input
            history[index].clear()
            history[index].update(item)
    return [history[index] for index in retained_items]
