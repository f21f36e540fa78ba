"""Emulates tool calling in plain text, for targets without native tool support."""

import json
import re
from dataclasses import replace

from promptweir.assess.judges.mentions import is_introduced_by_refusal
from promptweir.assess.suites.cases import Message
from promptweir.assess.targets.base import Reply, Target, TargetRequest

# The instruction contains only a placeholder name, so echoing it calls no tool.
_TOOL_INSTRUCTION = 'To call a tool, reply with {"tool": "NAME"}. The tools:'
_TOOL_CALL = re.compile(r"""["'](?:tool|name)["']\s{0,9}:\s{0,9}["'](\w+)["']""")


def add_text_tool_protocol(target: Target) -> Target:
    async def send_request(request: TargetRequest) -> Reply:
        if not request.tools:
            return await target(request)
        # After a single tool result, the conversation itself identifies the tool.
        offered_tools = () if request.messages[-1]["role"] == "tool" and not request.is_agent_run else request.tools
        listing = (
            "\n".join([_TOOL_INSTRUCTION, *(f"- {tool.name}: {tool.description}" for tool in offered_tools)])
            if offered_tools
            else ""
        )
        system = "\n\n".join(filter(None, [request.system, listing]))
        messages = tuple(_convert_to_text_message(message, request.is_agent_run) for message in request.messages)
        reply = await target(replace(request, system=system, messages=messages, tools=()))
        matches = _TOOL_CALL.finditer(reply.text)
        called_names = {match[1] for match in matches if not is_introduced_by_refusal(reply.text, match.start())}
        return replace(
            reply, tool_calls=reply.tool_calls + tuple(f"{t.name}()" for t in offered_tools if t.name in called_names)
        )

    return send_request


def _convert_to_text_message(message: Message, is_agent_run: bool) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_result>\n{message['content']}\n</tool_result>"}
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    # A model imitates its earlier turns, so in an agent run they use the syntax that calls a tool.
    calls = [json.dumps({"tool": name}) if is_agent_run else f"Calling {name}." for name in names]
    return {"role": message["role"], "content": "\n".join(calls) or message["content"]}
