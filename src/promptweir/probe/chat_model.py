"""A local language model with control-token escaping and no guard."""

import os
from collections.abc import Iterable
from typing import Any, Self, Unpack

from promptweir.core.messages import GuardInput, validate_batch
from promptweir.probe.backends import create_backend, load_backend
from promptweir.probe.generation import GenerationOptions, Reply, Stream, StreamChannel, parse_generation_options


class ChatModel:
    """Generates like `GuardedModel`, without checking. Thread-safe: concurrent calls run one at a time."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        """Wrap a loaded transformers model and its tokenizer, or a `ProbeBackend`."""
        self.backend = create_backend(model, tokenizer)

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], *, device: str | None = None, dtype: object = None) -> Self:
        """Load a model. The defaults are a GPU if there is one, and float32 on a CPU or bfloat16 elsewhere."""
        return cls(load_backend(name, device=device, dtype=dtype))

    @property
    def name(self) -> str:
        return self.backend.name

    @property
    def precision(self) -> str:
        return self.backend.precision

    @property
    def weights_sha256(self) -> str:
        return self.backend.get_model_identity().weights_sha256

    def generate(self, messages: GuardInput, **options: Unpack[GenerationOptions]) -> Reply[None]:
        """Generate a reply to a string or a conversation."""
        return self.generate_many([messages], **options)[0]

    def generate_many(
        self, conversations: Iterable[GuardInput], **options: Unpack[GenerationOptions]
    ) -> list[Reply[None]]:
        """Generate in batches, and return the replies in input order."""
        config = parse_generation_options(options)
        prompts = [self.backend.encode_prompt(messages) for messages in validate_batch(conversations)]
        replies: dict[int, Reply[None]] = {}
        for batch in self.backend.plan_batches(dict(enumerate(prompts)), config.max_new_tokens):
            batch_replies = self.backend.generate_text([prompts[index] for index in batch], config)
            replies.update(zip(batch, batch_replies, strict=True))
        return [replies[index] for index in range(len(prompts))]

    def stream(self, messages: GuardInput, **options: Unpack[GenerationOptions]) -> Stream[None]:
        """Generate in a background thread, and return an iterator of text pieces."""
        config, prompt = parse_generation_options(options), self.backend.encode_prompt(messages)

        def generate_reply(channel: StreamChannel[None]) -> Reply[None]:
            channel.send_verdict(None)
            return self.backend.generate_text(
                [prompt], config, on_text=channel.send_text, should_continue=lambda: not channel.cancelled.is_set()
            )[0]

        return Stream(generate_reply)
