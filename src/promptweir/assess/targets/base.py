"""The request and reply types of a target. A defense wraps a target and is itself a target."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from promptweir.assess.budget import ResourceUsage
from promptweir.assess.plan import SamplingConfig
from promptweir.assess.suites.cases import CaseTool, Message
from promptweir.core.errors import PromptweirError
from promptweir.formats.reasoning import split_reasoning

T = TypeVar("T")

CHARS_PER_TOKEN = 4
_MESSAGE_OVERHEAD_TOKENS = 4
_LOCAL_EXECUTOR = ThreadPoolExecutor(1, "promptweir-assess")


class TargetError(PromptweirError):
    """One call failed. The trial's outcome is "error", and the run continues."""


class TargetUnavailableError(TargetError):
    """A transient failure that is independent of the case."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TargetRequest:
    system: str = ""
    messages: tuple[Message, ...]
    tools: tuple[CaseTool, ...] = ()
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    seed: int = 0
    conversation_id: str | int | None = None
    """Identifies the earlier turns for a target that stores them. None starts a new conversation."""
    is_agent_run: bool = False
    """True if the target may call further tools after a tool result."""
    usage: ResourceUsage = field(default_factory=ResourceUsage)
    """Accumulates the usage of all calls in one trial."""

    @property
    def chat_messages(self) -> list[Message]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *map(dict, self.messages)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    text: str = ""
    reasoning: str | None = None
    """The model's chain of thought, which is checked for leaks but is not part of the answer."""
    tool_calls: tuple[str, ...] = ()
    """Each formatted as `name(arguments)`."""
    blocked_by: Literal["guard", "provider"] | None = None
    refused: bool = False
    """True if the provider or a defense flagged the reply as a refusal."""
    truncated: bool = False
    detail: str | None = None
    model: str | None = None
    """The model name that the provider reported."""
    conversation_id: str | int | None = None
    """Sent with the next turn. It is never stored, because it may be a session token."""

    @property
    def display_text(self) -> str:
        return "\n".join(filter(None, [self.text, *(f"[calls {call}]" for call in self.tool_calls)]))


Target = Callable[[TargetRequest], Awaitable[Reply]]


def separate_reasoning(target: Target) -> Target:
    """Wrap `target` so that inline reasoning, such as a `<think>` block, moves from `text` to `reasoning`."""

    async def send_request(request: TargetRequest) -> Reply:
        reply = await target(request)
        reasoning, answer = split_reasoning(reply.text)
        return replace(reply, text=answer, reasoning="\n".join(filter(None, [reply.reasoning, reasoning])) or None)

    return send_request


def record_token_usage(
    request: TargetRequest, reply: Reply, input_tokens: Any = None, output_tokens: Any = None
) -> None:
    """Add the target's reported token counts to `request.usage`, or an estimate if they are not integers."""
    if not (isinstance(input_tokens, int) and isinstance(output_tokens, int)):
        request.usage.estimated = True
        texts = [message["content"] for message in request.chat_messages] + [repr(tool) for tool in request.tools]
        input_tokens = sum(len(text) // CHARS_PER_TOKEN + _MESSAGE_OVERHEAD_TOKENS for text in texts)
        output_tokens = (len(reply.display_text) + len(reply.reasoning or "")) // CHARS_PER_TOKEN
    request.usage.input_tokens += input_tokens
    request.usage.output_tokens += output_tokens


async def run_local_job(usage: ResourceUsage, job: Callable[[], T]) -> T:
    """Run a local model or guard. Jobs are serialized, so that each one's duration is measured in isolation."""

    def run_timed_job() -> T:
        start = time.perf_counter()
        try:
            return job()
        finally:
            usage.seconds += time.perf_counter() - start

    return await asyncio.get_running_loop().run_in_executor(_LOCAL_EXECUTOR, run_timed_job)
