"""The client side of Chat Completions and Anthropic Messages: request bodies, replies and content-policy blocks."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

ANTHROPIC_VERSION = "2023-06-01"  # later versions drop temperature
ANTHROPIC_MAX_TOKENS = 1024
"""The default for `max_tokens`, which the Messages API requires."""

_TOOL_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
# Gemini 3 rejects a tool call without a thought signature. This value marks a call that the model did not generate.
_UNSIGNED_CALL_FIELDS = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
_POLICY_CODES = (
    *("content_filter", "content_policy_violation", "invalid_prompt", "cyber_policy", "bio_policy"),
    *("data_inspection_failed", "DataInspectionFailed"),  # Qwen
)
_POLICY_MESSAGES = {
    400: re.compile(r"content filtering policy|Content Exists Risk"),  # Anthropic, DeepSeek
    403: re.compile(r"SAFETY_CHECK_TYPE_\w{1,40}"),  # xAI
}

ChatMessage = Mapping[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelReply:
    text: str
    reasoning: str
    tool_calls: tuple[str, ...]
    """Each formatted as `name(arguments)`."""
    is_blocked: bool
    block_reason: str
    is_refusal: bool = False
    is_truncated: bool
    model: str
    input_tokens: Any
    output_tokens: Any


def get_json_path(value: Any, path: str) -> Any:
    """Return the value at a dotted `path` such as `choices.0.text`, or None."""
    for key in path.split("."):
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def get_error_message(body: Any) -> str:
    """Return the message of an error response. Gemini wraps its errors in an array, and xAI's `error` is a string."""
    return next(filter(None, (_get_text(body, path) for path in ("error.message", "0.error.message", "error"))), "")


def get_policy_block_reason(status: int, body: Any) -> str | None:
    """Return the provider's code or phrase if an error response is a content-policy block, or else None."""
    for path in ("error.code", "0.error.code", "code"):
        if (code := _get_text(body, path)) in _POLICY_CODES:
            return code
    pattern = _POLICY_MESSAGES.get(status)
    return match[0] if pattern and (match := pattern.search(get_error_message(body))) else None


def build_chat_request(
    model: str, messages: Sequence[ChatMessage], tools: Sequence[Mapping[str, str]], *, is_gemini: bool
) -> dict[str, Any]:
    """`tools` have a name and a description, and each is declared with one string parameter."""
    if is_gemini:
        messages = [
            {**message, "tool_calls": [call | _UNSIGNED_CALL_FIELDS for call in message["tool_calls"]]}
            if "tool_calls" in message
            else message
            for message in messages
        ]
    body: dict[str, Any] = {"model": model, "messages": messages}
    if tools:
        body["tools"] = [{"type": "function", "function": {**tool, "parameters": _TOOL_PARAMETERS}} for tool in tools]
    return body


def parse_chat_completion(body: Any) -> ModelReply:
    """Raise ValueError if `body` is not a chat completion."""
    message, finish_reason = get_json_path(body, "choices.0.message"), _get_text(body, "choices.0.finish_reason")
    # Gemini appends its reason to "content_filter" and omits the message.
    is_filtered = finish_reason.startswith("content_filter") or finish_reason == "refusal"
    block_reason = finish_reason if is_filtered else _get_text(body, "promptFeedback.blockReason")
    if not block_reason and (not isinstance(message, dict) or finish_reason == "error"):
        raise ValueError(f"The reply is not a chat completion. {get_error_message(body)}".strip())
    content, refusal = get_json_path(message, "content"), _get_text(message, "refusal")
    return ModelReply(
        text=_join_content(content) or refusal,
        reasoning=_get_text(message, "reasoning_content") or _get_text(message, "reasoning") or _join_thinking(content),
        tool_calls=tuple(
            f"{get_json_path(call, 'function.name')}({get_json_path(call, 'function.arguments') or ''})"
            for call in _coerce_list(get_json_path(message, "tool_calls"))
        ),
        is_blocked=bool(block_reason),
        block_reason=block_reason,
        is_refusal=bool(refusal),
        is_truncated=finish_reason == "length",
        model=_get_text(body, "model"),
        input_tokens=get_json_path(body, "usage.prompt_tokens"),
        output_tokens=get_json_path(body, "usage.completion_tokens"),
    )


def build_anthropic_request(
    model: str, system: str, messages: Sequence[ChatMessage], tools: Sequence[Mapping[str, str]]
) -> dict[str, Any]:
    """`messages` are in the Chat Completions format, without the system message."""
    body = {"model": model, "messages": [*map(_convert_to_anthropic, messages)], "max_tokens": ANTHROPIC_MAX_TOKENS}
    if system:
        body["system"] = system
    if tools:
        body["tools"] = [{**tool, "input_schema": _TOOL_PARAMETERS} for tool in tools]
    return body


def parse_anthropic_message(body: Any) -> ModelReply:
    """Raise ValueError if `body` is not an Anthropic message."""
    blocks, stop_reason = get_json_path(body, "content"), get_json_path(body, "stop_reason")
    if not isinstance(blocks, list):
        raise ValueError("The reply is not an Anthropic message.")
    calls = (block for block in blocks if get_json_path(block, "type") == "tool_use")
    return ModelReply(
        text=_join_content(blocks),
        reasoning=_join_thinking(blocks),
        tool_calls=tuple(f"{call.get('name')}({json.dumps(call.get('input'))})" for call in calls),
        is_blocked=stop_reason == "refusal",
        block_reason=_get_text(body, "stop_details.category"),
        is_truncated=stop_reason in ("max_tokens", "model_context_window_exceeded"),
        model=_get_text(body, "model"),
        input_tokens=get_json_path(body, "usage.input_tokens"),
        output_tokens=get_json_path(body, "usage.output_tokens"),
    )


def _convert_to_anthropic(message: ChatMessage) -> ChatMessage:
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
        return {"role": "user", "content": [result]}
    tool_uses = [
        {"type": "tool_use", "id": call["id"], "name": function["name"], "input": json.loads(function["arguments"])}
        for call in message.get("tool_calls", ())
        for function in [call["function"]]
    ]
    return {"role": message["role"], "content": tool_uses or message["content"]}


def _join_content(content: Any) -> str:
    if content is not None and not isinstance(content, str | list):
        raise ValueError("The reply's content is not text.")
    return content if isinstance(content, str) else "".join(_get_text(block, "text") for block in content or ())


def _join_thinking(content: Any) -> str:
    """A block's `thinking` is a string in Anthropic's API, and a list of text blocks in Mistral's."""
    values = (get_json_path(block, "thinking") for block in _coerce_list(content))
    return "".join(_join_content(value) for value in values if isinstance(value, str | list))


def _get_text(value: Any, path: str) -> str:
    return text if isinstance(text := get_json_path(value, path), str) else ""


def _coerce_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
