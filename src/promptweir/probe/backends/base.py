"""The interface between probes and an inference library. Only token ids and numpy arrays cross it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from promptweir.core.messages import GuardInput
from promptweir.probe.classifiers import Floats
from promptweir.probe.generation import GenerationConfig, Reply, TextCallback
from promptweir.probe.model import ModelIdentity
from promptweir.probe.pooling import PoolingSpec
from promptweir.probe.prompt import TokenizedPrompt

NO_ACTIVATIONS_MESSAGE = "The model ran without passing through the probe's layers."


@dataclass(frozen=True, slots=True)
class PrefillCheck:
    """A check that a backend runs inside prefill, as soon as the deepest of `pooling.layers` is computed."""

    pooling: PoolingSpec
    is_allowed: Callable[[list[Floats]], bool]
    """Called once with [vectors, layers, width] for each prompt. False aborts the whole batch."""


class ProbeBackend(Protocol):
    """A loaded language model. Methods are thread-safe, and leave no state that changes a later call's result."""

    name: str
    """The name or path from which `load_backend` loads this model."""
    context_length: int

    @property
    def layer_count(self) -> int: ...

    @property
    def device_type(self) -> str:
        """Such as "cpu" or "cuda"."""

    @property
    def precision(self) -> str:
        """The weights' number format, as a key of `ProbeManifest.precisions`."""

    def get_model_identity(self) -> ModelIdentity: ...

    def encode_prompt(self, messages: GuardInput, max_tokens: int | None = None) -> TokenizedPrompt:
        """Raise `InputTooLargeError` if the prompt exceeds `max_tokens`, or leaves no room for one generated token."""

    def plan_batches(self, prompts: Mapping[int, TokenizedPrompt], max_new_tokens: int) -> Iterator[list[int]]:
        """Partition the keys of `prompts` into batches. A backend without batching yields one key at a time."""

    def extract_activations(
        self, prompts: Sequence[TokenizedPrompt], pooling: PoolingSpec, prefix_ids: Sequence[int] = ()
    ) -> list[Floats]:
        """Return [vectors, layers, width] for each prompt, computing no more layers than necessary.

        `prefix_ids` are trusted tokens with which all `prompts` start. A backend may cache their keys and values.
        """

    def generate_text(
        self,
        prompts: Sequence[TokenizedPrompt],
        config: GenerationConfig,
        *,
        prefill_check: PrefillCheck | None = None,
        on_text: TextCallback | None = None,
        should_continue: Callable[[], bool] = lambda: True,
    ) -> list[Reply[None]]:
        """Generate one reply for each prompt, or return an empty list if `prefill_check` aborts the batch.

        `should_continue` is called for each token, before its text goes to `on_text`. An exception from any callback
        must reach the caller, and no text may follow it. An aborted prefill must not stay in a key-value cache.
        """
