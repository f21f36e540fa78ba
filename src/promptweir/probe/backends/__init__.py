"""Backend selection. A backend's module, and with it the inference library, is imported only here and on demand."""

import os
from collections.abc import Sequence
from typing import Any, cast

from promptweir.core.errors import require_extra
from promptweir.probe.backends.base import ProbeBackend


def load_backend(
    name: str | os.PathLike[str],
    *,
    device: str | None = None,
    dtype: object = None,
    verified_precisions: Sequence[str] = (),
) -> ProbeBackend:
    """Load a model by name or path.

    Without `dtype`, use the device's default precision, or `verified_precisions[0]` if the default is not among them.
    """
    require_extra("probe", "torch", "transformers")
    from promptweir.probe.backends.transformers.backend import TransformersBackend

    return TransformersBackend.from_pretrained(name, device=device, dtype=dtype, precisions=verified_precisions)


def create_backend(model: Any, tokenizer: Any = None) -> ProbeBackend:
    """Return the backend for a loaded transformers model and its tokenizer, or `model` if it is a backend."""
    if hasattr(model, "extract_activations"):  # a runtime protocol check would evaluate every property
        return cast(ProbeBackend, model)
    require_extra("probe", "torch", "transformers")
    from promptweir.probe.backends.transformers.backend import TransformersBackend

    return TransformersBackend(model, tokenizer)
