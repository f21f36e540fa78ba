"""`ProbeBackend` for a transformers causal language model."""

import copy
import hashlib
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StoppingCriteriaList
from transformers.cache_utils import DynamicCache, DynamicLayer

from promptweir.core.cpu import get_cpu_count
from promptweir.core.errors import CheckError, ModelError
from promptweir.core.messages import GuardInput
from promptweir.probe.backends.base import NO_ACTIVATIONS_MESSAGE, PrefillCheck
from promptweir.probe.backends.transformers import devices
from promptweir.probe.backends.transformers.decoding import IncrementalDecoder, TokenStreamCriteria
from promptweir.probe.backends.transformers.hooks import ForwardAbortError, find_layers, register_hooks
from promptweir.probe.backends.transformers.pooling import PoolingHook
from promptweir.probe.backends.transformers.tokenization import TransformersChatTemplate
from promptweir.probe.classifiers import Floats
from promptweir.probe.generation import GenerationConfig, Reply, StopSequenceBuffer, TextCallback
from promptweir.probe.model import ModelIdentity
from promptweir.probe.pooling import PoolingSpec
from promptweir.probe.prompt import TokenizedPrompt

DEFAULT_CONTEXT_LENGTH = 8192
"""For a model whose configuration has no `max_position_embeddings`."""
_MAX_BATCH_TOKENS = 8192
_MAX_BATCH_ROWS = 32


class _PrefixCacheEntry(NamedTuple):
    prefix_ids: tuple[int, ...]
    deepest_layer: int
    model_arguments: dict[str, Any]


class TransformersBackend:
    """Calls are serialized by a lock. Hooks and evaluation mode last only for the duration of a call."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.template = TransformersChatTemplate(tokenizer)
        self.name: str = model.name_or_path or type(model).__name__
        config = model.config.get_text_config(decoder=True)
        self.context_length: int = getattr(config, "max_position_embeddings", None) or DEFAULT_CONTEXT_LENGTH
        self._lock = threading.RLock()
        self._prefix_cache: _PrefixCacheEntry | None = None

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike[str], *, device: str | None, dtype: object, precisions: Sequence[str]
    ) -> Self:
        """Load safetensors weights only, and no remote code."""
        device = device or devices.select_default_device()
        precision = devices.select_precision(device, dtype, precisions)
        devices.validate_device(device)
        try:
            model: Any = AutoModelForCausalLM.from_pretrained(
                name, dtype=getattr(torch, precision), use_safetensors=True, trust_remote_code=False
            )
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot load the language model {name}: {str(error).splitlines()[0]}") from error
        try:
            return cls(model.to(device), tokenizer)
        except torch.cuda.OutOfMemoryError:
            raise ModelError(f"{name} does not fit in the free memory of {device} at {precision}.") from None

    @cached_property
    def layers(self) -> list[torch.nn.Module]:
        return find_layers(self.model)

    @property
    def layer_count(self) -> int:
        return len(self.layers)

    @property
    def device_type(self) -> str:
        return str(self.model.device.type)

    @property
    def precision(self) -> str:
        return devices.format_dtype(self.model.dtype)

    def get_model_identity(self) -> ModelIdentity:
        return ModelIdentity(self.name, self.precision, self._weights_sha256, self.template.sha256)

    @cached_property
    def _weights_sha256(self) -> str:
        """The hash of every parameter as loaded, which distinguishes a fine-tuned copy with the same name."""
        if any(parameter.is_meta for parameter in self.model.parameters()):
            raise ModelError(f"{self.name} has offloaded weights, which a probe cannot be matched to. Load it whole.")
        with ThreadPoolExecutor(min(8, get_cpu_count())) as executor:
            return hashlib.sha256(b"".join(executor.map(_hash_parameter, self.model.parameters()))).hexdigest()

    def encode_prompt(self, messages: GuardInput, max_tokens: int | None = None) -> TokenizedPrompt:
        return self.template.encode_prompt(messages, min(self.context_length - 1, max_tokens or self.context_length))

    def plan_batches(self, prompts: Mapping[int, TokenizedPrompt], max_new_tokens: int) -> Iterator[list[int]]:
        """Group prompts of similar length. One that may fill the context is alone, or it would truncate the others."""
        batch: list[int] = []
        for index in sorted(prompts, key=lambda index: len(prompts[index].ids)):
            if batch:
                max_length = min(
                    self.context_length,
                    _MAX_BATCH_TOKENS / (len(batch) + 1),
                    max_new_tokens + 2 * len(prompts[batch[0]].ids),
                )
                if len(prompts[index].ids) + max_new_tokens > max_length or len(batch) == _MAX_BATCH_ROWS:
                    yield batch
                    batch = []
            batch.append(index)
        if batch:
            yield batch

    def extract_activations(
        self, prompts: Sequence[TokenizedPrompt], pooling: PoolingSpec, prefix_ids: Sequence[int] = ()
    ) -> list[Floats]:
        pooled_rows: list[Floats] = []
        inputs: dict[str, Any] = self.pad_batch([prompt.ids for prompt in prompts], pad_left=False)
        with self._enter_inference_mode():
            cache_arguments = self._get_prefix_arguments(tuple(prefix_ids), max(pooling.layers)) if prefix_ids else {}
            cached_token_count = len(prefix_ids) if cache_arguments else 0
            inputs["input_ids"] = inputs["input_ids"][:, cached_token_count:]
            for argument_name, cache in cache_arguments.items():
                inputs[argument_name] = copy.deepcopy(cache)
                inputs[argument_name].batch_repeat_interleave(len(prompts))
            hook = PoolingHook(
                pooling, prompts, pooled_rows.extend, pad_left=False, cached_token_count=cached_token_count
            )
            with register_hooks(self.layers, pooling.layers, hook):
                self.model(**inputs, use_cache=bool(cache_arguments))
        if not pooled_rows:
            raise CheckError(NO_ACTIVATIONS_MESSAGE)
        return pooled_rows

    def _get_prefix_arguments(self, prefix_ids: tuple[int, ...], deepest_layer: int) -> dict[str, Any]:
        """Return the `forward` argument that holds the keys and values of `prefix_ids`. The last prefix is cached."""
        if self._prefix_cache is None or self._prefix_cache[:2] != (prefix_ids, deepest_layer):
            arguments = self._prefill_prefix(prefix_ids, deepest_layer)
            self._prefix_cache = _PrefixCacheEntry(prefix_ids, deepest_layer, arguments)
        return self._prefix_cache.model_arguments

    def _prefill_prefix(self, prefix_ids: tuple[int, ...], deepest_layer: int) -> dict[str, Any]:
        """Return no argument for a model without a plain key-value cache, such as one with sliding windows."""
        # transformers renamed this argument during version 5.
        argument_names = {"cache", "past_key_values"} & inspect.signature(self.model.forward).parameters.keys()
        cache: Any = DynamicCache(config=self.model.config)
        is_plain_cache = all(type(layer) is DynamicLayer for layer in cache.layers)
        if not (argument_names and is_plain_cache and self.model._supports_default_dynamic_cache()):
            return {}
        arguments = {min(argument_names): cache}
        with register_hooks(self.layers, [deepest_layer], _stop_forward_pass):
            self.model(**self.pad_batch([prefix_ids], pad_left=False), **arguments, use_cache=True)
        return arguments if cache.get_seq_length() == len(prefix_ids) else {}

    def generate_text(
        self,
        prompts: Sequence[TokenizedPrompt],
        config: GenerationConfig,
        *,
        prefill_check: PrefillCheck | None = None,
        on_text: TextCallback | None = None,
        should_continue: Callable[[], bool] = lambda: True,
    ) -> list[Reply[None]]:
        """Run one left-padded batch through transformers' own `generate`."""
        inputs = self.pad_batch([prompt.ids for prompt in prompts], pad_left=True)
        eos_ids = self.model.generation_config.eos_token_id
        eos_ids = [] if eos_ids is None else [eos_ids] if isinstance(eos_ids, int) else eos_ids
        decoders = [
            IncrementalDecoder(self.template.fast_tokenizer, eos_ids, StopSequenceBuffer(config.stop, on_text))
            for _ in prompts
        ]
        with self._enter_inference_mode(), devices.use_seed(config.seed, self.model.device), ExitStack() as hooks:
            if prefill_check:
                hook = PoolingHook(prefill_check.pooling, prompts, prefill_check.is_allowed, pad_left=True)
                hooks.enter_context(register_hooks(self.layers, prefill_check.pooling.layers, hook))
            self.model.generate(
                **inputs,
                **_build_sampling_arguments(config),
                max_new_tokens=min(config.max_new_tokens, self.context_length - inputs["input_ids"].shape[1]),
                stopping_criteria=StoppingCriteriaList([TokenStreamCriteria(decoders, should_continue)]),
                pad_token_id=eos_ids[0] if eos_ids else 0,
                num_beams=1,
                num_return_sequences=1,
                prefill_chunk_size=None,
            )
            return [
                Reply(
                    text=decoder.finish_text(),
                    verdict=None,
                    finish_reason="stop" if decoder.is_stopped else "length",
                    prompt_tokens=len(prompt.ids),
                    completion_tokens=len(decoder.ids),
                )
                for prompt, decoder in zip(prompts, decoders, strict=True)
            ]
        return []  # register_hooks suppressed StopForward

    def pad_batch(self, rows: Sequence[Sequence[int]], *, pad_left: bool) -> dict[str, torch.Tensor]:
        """Pad each row with its own first token, so that padding does not affect the repetition penalty."""
        padded_length = max(map(len, rows))
        ids = torch.zeros(len(rows), padded_length, dtype=torch.long)
        mask = torch.zeros_like(ids)
        for index, row in enumerate(rows):
            columns = slice(padded_length - len(row), None) if pad_left else slice(len(row))
            ids[index], mask[index, columns] = row[0], 1
            ids[index, columns] = torch.tensor(row)
        return {"input_ids": ids.to(self.model.device), "attention_mask": mask.to(self.model.device)}

    @contextmanager
    def _enter_inference_mode(self) -> Iterator[None]:
        """Hold the lock, with gradients and dropout disabled."""
        with self._lock, torch.inference_mode():
            training_modules = [m for m in self.model.modules() if m.training] if self.model.training else []
            try:
                for module in training_modules:
                    module.training = False
                yield
            finally:
                for module in training_modules:
                    module.training = True


def _build_sampling_arguments(config: GenerationConfig) -> dict[str, Any]:
    arguments: dict[str, Any] = {"do_sample": config.temperature > 0}
    if arguments["do_sample"]:
        arguments |= {"temperature": max(config.temperature, 1e-5), "top_p": config.top_p, "top_k": config.top_k}
    if config.repetition_penalty is not None:
        arguments["repetition_penalty"] = config.repetition_penalty
    return arguments


def _hash_parameter(parameter: torch.Tensor) -> bytes:
    return hashlib.sha256(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy().data).digest()


def _stop_forward_pass(layer: int, states: torch.Tensor) -> None:
    raise ForwardAbortError
