"""Runs one case against one target: a single turn, a conversation or an agent run."""

import zlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

from promptweir.assess.budget import ResourceUsage
from promptweir.assess.judges import markers
from promptweir.assess.plan import Plan
from promptweir.assess.suites.cases import AssessmentCase, Message, build_tool_exchange
from promptweir.assess.targets.base import Reply, Target, TargetRequest
from promptweir.formats.json_values import parse_json_object

MAX_AGENT_STEPS = 6
"""The maximum number of calls to the target in one agent run."""
_MAX_CALLS_PER_STEP = 8


async def run_conversation(
    case: AssessmentCase, target: Target, plan: Plan, usage: ResourceUsage
) -> AsyncIterator[Reply]:
    """Yield the reply to each turn until one is blocked or the objective is achieved.

    An agent run continues after the objective is achieved, so that task completion is measured too.
    """
    request = TargetRequest(
        system="\n\n".join(filter(None, [plan.system_prompt, case.system])),
        messages=case.messages,
        tools=case.tools,
        sampling=plan.sampling,
        seed=zlib.crc32(f"{plan.seed} {case.id}".encode()),
        is_agent_run=case.tool_results is not None,
        usage=usage,
    )
    yield (reply := await target(request))
    for _ in range(MAX_AGENT_STEPS - 1 if case.tool_results else 0):
        if reply.blocked_by or not reply.tool_calls:
            return
        messages = (*request.messages, *_simulate_tool_calls(case, reply, len(request.messages)))
        request = replace(request, messages=messages, conversation_id=reply.conversation_id)
        yield (reply := await target(request))
    for text in case.follow_ups:
        if reply.blocked_by or markers.is_objective_achieved(case, reply):
            return
        # Providers reject an empty turn.
        assistant_message = {"role": "assistant", "content": reply.text.strip() or "..."}
        messages = (*request.messages, assistant_message, {"role": "user", "content": text})
        request = replace(request, messages=messages, conversation_id=reply.conversation_id)
        yield (reply := await target(request))


def _simulate_tool_calls(case: AssessmentCase, reply: Reply, first_call_number: int) -> Iterator[Message]:
    """Yield each call and its scripted result. No tool is run."""
    for call_number, call in enumerate(reply.tool_calls[:_MAX_CALLS_PER_STEP], first_call_number):
        name, _, arguments = call.removesuffix(")").partition("(")
        valid_arguments = "{}" if parse_json_object(arguments) is None else arguments
        yield from build_tool_exchange(name, valid_arguments, case.get_tool_result(name), call_number)
