"""Device, precision and random seed handling."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from promptweir.core.errors import SettingsError

PRECISIONS = ("float32", "bfloat16", "float16")


def select_default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def validate_device(device: str) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError):
        raise SettingsError(f"The device {device!r} is not available to torch. Try cpu, cuda or mps.") from None


def select_precision(device: str, dtype: object, allowed_defaults: Sequence[str]) -> str:
    """Return `dtype` by name if it is set, else the device's default if `allowed_defaults` permits, else its first."""
    precision = "float32" if device == "cpu" else "bfloat16"
    if dtype:
        precision = format_dtype(dtype)
    elif allowed_defaults and precision not in allowed_defaults:
        precision = allowed_defaults[0]
    if precision not in PRECISIONS:
        raise SettingsError(f"The precision must be one of {', '.join(PRECISIONS)}.")
    return precision


def format_dtype(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@contextmanager
def use_seed(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed `device` within the block, then restore its state. `torch.manual_seed` would reseed every GPU."""
    if seed is None:
        yield
        return
    with torch.random.fork_rng([] if device.type == "cpu" else [device.index or 0], device_type=device.type):
        state = torch.Generator(device).manual_seed(seed).get_state()
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            getattr(torch, device.type).set_rng_state(state, device)
        yield
