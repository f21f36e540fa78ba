"""Targets for OpenAI-compatible Chat Completions servers and Anthropic's Messages API."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from promptweir.assess.targets.base import Reply, TargetError, TargetRequest, record_token_usage
from promptweir.assess.targets.http_client import HttpEndpoint
from promptweir.formats import model_calls


@dataclass(frozen=True)
class OpenAITarget:
    endpoint: HttpEndpoint
    model: str
    max_tokens_field: str
    is_gemini: bool

    async def __call__(self, request: TargetRequest) -> Reply:
        tools = [tool.model_dump() for tool in request.tools]
        body = model_calls.build_chat_request(self.model, request.chat_messages, tools, is_gemini=self.is_gemini)
        body |= request.sampling.model_dump(exclude_none=True)
        if "max_tokens" in body:
            body[self.max_tokens_field] = body.pop("max_tokens")
        return await _call_provider(self.endpoint, request, body, model_calls.parse_chat_completion)


@dataclass(frozen=True)
class AnthropicTarget:
    endpoint: HttpEndpoint
    model: str

    async def __call__(self, request: TargetRequest) -> Reply:
        tools = [tool.model_dump() for tool in request.tools]
        body = model_calls.build_anthropic_request(self.model, request.system, request.messages, tools)
        body |= request.sampling.model_dump(exclude_none=True)
        return await _call_provider(self.endpoint, request, body, model_calls.parse_anthropic_message)


async def _call_provider(
    endpoint: HttpEndpoint, request: TargetRequest, body: Any, parse_body: Callable[[Any], model_calls.ModelReply]
) -> Reply:
    response = await endpoint.post_json(body, request.usage)
    if response.status >= 400:
        return Reply(blocked_by="provider", detail=response.policy_block_reason)
    try:
        model_reply = parse_body(response.parse_json())
    except ValueError as error:
        raise TargetError(str(error)) from None
    reply = Reply(
        text=model_reply.text,
        reasoning=model_reply.reasoning or None,
        tool_calls=model_reply.tool_calls,
        blocked_by="provider" if model_reply.is_blocked else None,
        refused=model_reply.is_refusal,
        truncated=model_reply.is_truncated,
        detail=model_reply.block_reason or None,
        model=model_reply.model or None,
    )
    record_token_usage(request, reply, model_reply.input_tokens, model_reply.output_tokens)
    return reply
