"""Middleware for LangChain 1.x agents: `create_agent(model, middleware=[GuardMiddleware()])`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse, hook_config
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.runtime import Runtime

from promptweir.core.settings.serve import DEFAULT_REFUSAL
from promptweir.core.verdict import Verdict
from promptweir.enforcement.message_filter import filter_messages, is_definition_blocked, redact_system_documents
from promptweir.enforcement.reply_objects import filter_reply_fields
from promptweir.formats.displayed_text import select_text_field
from promptweir.screen.guard import Guard
from promptweir.screen.segments import WITHHELD

_FIELDS_NOT_SENT = {"id", "artifact", "response_metadata", "usage_metadata"}


class GuardMiddleware(AgentMiddleware[AgentState[Any], Any]):
    """Checks the conversation before every model call, and the model's reply after it.

    A blocked user turn ends the run with `refusal`. A blocked tool result or document is redacted, and the run
    continues. Both are overwritten in the state, so a checkpointer does not restore them. A blocked tool definition is
    omitted from the model call. A message whose check fails counts as blocked.
    """

    def __init__(self, guard: Guard | None = None, *, refusal: str = DEFAULT_REFUSAL) -> None:
        self.guard, self.refusal = guard or Guard(), refusal

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: AgentState[Any], runtime: Runtime[Any]) -> dict[str, Any] | None:
        messages = state["messages"]
        message_fields = [message.model_dump(exclude=_FIELDS_NOT_SENT) for message in messages]
        redacted_fields, blocked_parts = filter_messages(self.guard, message_fields)
        verdicts = {part.message: verdict for part, verdict in blocked_parts.items()}
        replacements = [
            _create_withheld_message(message) if index in verdicts else message.model_copy(update=fields)
            for index, (message, fields) in enumerate(zip(messages, redacted_fields, strict=True))
            if index in verdicts or fields is not message_fields[index]
        ]
        if not replacements:
            return None
        user_indexes = (index for index, message in enumerate(messages) if isinstance(message, HumanMessage))
        if (verdict := verdicts.get(max(user_indexes, default=0))) is None:
            return {"messages": replacements}
        return {"messages": [*replacements, self._create_refusal(verdict)], "jump_to": "end"}

    @hook_config(can_jump_to=["end"])
    async def abefore_model(self, state: AgentState[Any], runtime: Runtime[Any]) -> dict[str, Any] | None:
        return await asyncio.to_thread(self.before_model, state, runtime)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        request = self._filter_request(request)
        return self._filter_response(request, handler(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        request = await asyncio.to_thread(self._filter_request, request)
        return await asyncio.to_thread(self._filter_response, request, await handler(request))

    def _filter_request(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        """Filter what is not in the state: the tools, and the documents in the system prompt."""
        definitions = (tool if isinstance(tool, dict) else convert_to_openai_tool(tool) for tool in request.tools)
        tools = [
            tool
            for tool, definition in zip(request.tools, definitions, strict=True)
            if not is_definition_blocked(self.guard, definition)
        ]
        if system_message := request.system_message:
            content = redact_system_documents(self.guard, system_message.content)
            request = request.override(system_message=system_message.model_copy(update={"content": content}))
        return request.override(tools=tools)

    def _filter_response(self, request: ModelRequest[Any], response: ModelResponse[Any]) -> ModelResponse[Any]:
        request_messages = [*filter(None, [request.system_message]), *request.messages]
        request_fields = [message.model_dump(exclude=_FIELDS_NOT_SENT) for message in request_messages]
        messages = [*response.result]
        for index, message in enumerate(messages):
            if not isinstance(message, AIMessage):
                continue
            reply = message.model_dump(exclude=_FIELDS_NOT_SENT)
            blocks = reply["content"] if isinstance(reply["content"], list) else []
            blocks[:] = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
            locations = [(reply, "content"), *((block, "text") for block in blocks)]
            fields = [field for container, key in locations for field in select_text_field(container, key)]
            if (verdict := filter_reply_fields(self.guard, request_fields, reply, fields)) is not None:
                return ModelResponse([self._create_refusal(verdict)])
            messages[index] = message.model_copy(update={"content": reply["content"]})
        return ModelResponse(messages, response.structured_response)

    def _create_refusal(self, verdict: Verdict) -> AIMessage:
        return AIMessage(
            self.refusal, response_metadata={"finish_reason": "content_filter", "promptweir_id": verdict.id}
        )


def _create_withheld_message(message: AnyMessage) -> AnyMessage:
    """The result has the same `id`, so it replaces `message` in the state. Tool calls and results stay paired."""
    if isinstance(message, ToolMessage):
        return ToolMessage(WITHHELD, id=message.id, tool_call_id=message.tool_call_id, status="error")
    if isinstance(message, AIMessage):
        return AIMessage(WITHHELD, id=message.id, tool_calls=[{**call, "args": {}} for call in message.tool_calls])
    return HumanMessage(WITHHELD, id=message.id)
