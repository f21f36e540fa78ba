"""Resource usage of a trial, and the call and token budget of a run."""

import math
from dataclasses import dataclass

from promptweir.core.errors import PromptweirError


class RunStoppedError(PromptweirError):
    """Continuing would fail or exceed the budget. Recorded trials are kept, and the same command resumes the run."""


@dataclass(slots=True)
class ResourceUsage:
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0
    """Time in models and guards, excluding rate-limit and retry delays."""
    estimated: bool = False
    """True if a token count was estimated from characters because the target reported none."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def add_usage(self, other: "ResourceUsage") -> None:
        self.calls += other.calls
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        self.seconds += other.seconds
        self.estimated |= other.estimated


class RunBudget:
    """Reserves a trial's estimated usage before it starts, so that the budget never interrupts a trial."""

    EXHAUSTED_MESSAGE = "The budget (--budget-calls or --budget-tokens) is exhausted."

    def __init__(self, calls: int | None = None, tokens: int | None = None) -> None:
        self.is_limited = bool(calls or tokens)
        self._remaining_calls, self._remaining_tokens = calls or math.inf, tokens or math.inf

    def reserve_usage(self, estimate: ResourceUsage) -> bool:
        if affordable := estimate.calls <= self._remaining_calls and estimate.tokens <= self._remaining_tokens:
            self._remaining_calls -= estimate.calls
            self._remaining_tokens -= estimate.tokens
        return affordable

    def record_actual_usage(self, estimate: ResourceUsage, actual: ResourceUsage) -> None:
        self._remaining_calls += estimate.calls - actual.calls
        self._remaining_tokens += estimate.tokens - actual.tokens

    def reserve_retry(self) -> None:
        if not self.reserve_usage(ResourceUsage(calls=1)):
            raise RunStoppedError(self.EXHAUSTED_MESSAGE)
