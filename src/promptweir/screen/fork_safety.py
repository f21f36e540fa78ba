"""Reinitialize locks and thread pools in a forked child, which inherits them without their threads."""

import os
from typing import Protocol
from weakref import WeakSet


class ForkResettable(Protocol):
    def reset_after_fork(self) -> None: ...


_instances: WeakSet[ForkResettable] = WeakSet()


def register_fork_handler(instance: ForkResettable) -> None:
    """Call `instance.reset_after_fork()` in every child that is forked while `instance` is alive."""
    _instances.add(instance)


def _reset_instances() -> None:
    for instance in _instances:
        instance.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_instances)
