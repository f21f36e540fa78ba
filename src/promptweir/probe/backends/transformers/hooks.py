"""Temporary forward hooks on a model's decoder layers."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from promptweir.core.errors import ModelError

LayerCallback = Callable[[int, torch.Tensor], None]
"""Called with a layer index and that layer's output, [rows, tokens, width]."""


class ForwardAbortError(Exception):
    """Raised by a `LayerCallback` to abort the forward pass."""


def find_layers(model: Any) -> list[torch.nn.Module]:
    """Return, for each layer ℓ, the module whose output is `hidden_states[ℓ + 1]`.

    For the last layer that is the whole decoder, because transformers reports its state after the final norm.
    """
    layer_count = model.config.get_text_config(decoder=True).num_hidden_layers
    for root in (model.get_decoder(), model):
        for parent in root.modules():
            for child in parent.children():
                if isinstance(child, torch.nn.ModuleList) and len(child) == layer_count:
                    return [*list(child)[:-1], parent]
    raise ModelError(f"Cannot find a list of {layer_count} layers in {type(model).__name__}.")


@contextmanager
def register_hooks(modules: list[torch.nn.Module], layers: Collection[int], callback: LayerCallback) -> Iterator[None]:
    """Call `callback` with the first output of each of `layers` in this thread. `ForwardAbortError` exits the block."""
    thread_id, pending_layers = threading.get_ident(), set(layers)

    def handle_output(layer: int, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if layer in pending_layers and threading.get_ident() == thread_id:
            pending_layers.remove(layer)
            callback(layer, output if isinstance(output, torch.Tensor) else output[0])

    with ExitStack() as hooks, suppress(ForwardAbortError):
        for layer in layers:
            hooks.enter_context(modules[layer].register_forward_hook(partial(handle_output, layer)))
        yield
