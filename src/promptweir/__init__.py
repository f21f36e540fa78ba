"""Protect LLM applications from jailbreaks, prompt injection and harmful requests."""

from importlib import import_module
from typing import TYPE_CHECKING

from promptweir.core.errors import CheckError, InputTooLargeError, PromptweirError
from promptweir.core.verdict import Action, Category, Evidence, Verdict

if TYPE_CHECKING:
    from promptweir.core.settings import Settings
    from promptweir.screen.guard import Guard

__all__ = [
    "Action",
    "Category",
    "CheckError",
    "Evidence",
    "Guard",
    "InputTooLargeError",
    "PromptweirError",
    "Settings",
    "Verdict",
]

# Loaded on first use, so that `promptweir --help` does not wait for the model runtime.
_LAZY = {"Guard": "promptweir.screen.guard", "Settings": "promptweir.core.settings"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)
