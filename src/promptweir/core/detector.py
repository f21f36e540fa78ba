"""The interface shared by the screen, the probe and the published baseline."""

import logging
from collections.abc import Callable, Iterable
from typing import Protocol

from promptweir.core.messages import GuardInput
from promptweir.core.verdict import Verdict

log = logging.getLogger("promptweir")

VerdictListener = Callable[[Verdict], object]


class Detector(Protocol):
    @property
    def model_version(self) -> str: ...

    def check(self, text: GuardInput, *, role: str = "user") -> Verdict:
        """Raises `CheckError` when the input could not be checked."""

    def check_many(self, texts: Iterable[GuardInput], *, role: str | Iterable[str] = "user") -> list[Verdict]:
        """One verdict for each input, in order. An input that could not be checked is blocked, with `error` set."""


def notify_listener(verdict: Verdict, listener: VerdictListener | None) -> Verdict:
    if listener:
        try:
            listener(verdict)
        except Exception as error:  # a listener's exception must not change the verdict
            log.warning("An on_verdict listener raised %s for verdict %s", type(error).__name__, verdict.id)
    return verdict
