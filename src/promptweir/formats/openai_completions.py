"""OpenAI's legacy Completions."""

from collections.abc import Iterator

from promptweir.formats.base import PromptFormat, TextDelta
from promptweir.formats.json_values import Json
from promptweir.formats.openai_chat import ChatCompletions, ChatStreamTerminator


def _convert_chat_reply(reply: Json) -> Json:
    """Convert a chat completion, or a chunk of one, to a text completion."""
    choices = [
        {
            "index": choice["index"],
            "text": choice.get("message", choice.get("delta")).get("content", ""),
            "finish_reason": choice["finish_reason"],
        }
        for choice in reply["choices"]
    ]
    return reply | {"object": "text_completion", "choices": choices}


class CompletionsStreamTerminator(ChatStreamTerminator):
    def build_refusal_events(self, text: str) -> Iterator[Json]:
        return map(_convert_chat_reply, super().build_refusal_events(text))


class LegacyCompletions(PromptFormat, ChatCompletions):
    name = "OpenAI Completions"
    path = "/v1/completions"
    is_chat = False
    terminator_class = CompletionsStreamTerminator

    def _build_refusal_body(self, request: Json, verdict_id: str, text: str) -> Json:
        return _convert_chat_reply(super()._build_refusal_body(request, verdict_id, text))

    def extract_text_deltas(self, event: Json) -> Iterator[TextDelta]:
        for choice in event.get("choices") or ():
            if isinstance(text := choice.get("text"), str):
                yield TextDelta(text, "text", choice.get("index", 0))
