"""The detector protocol, and its input and output types."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from promptweir.core.errors import InputTooLargeError
from promptweir.core.messages import Role
from promptweir.core.policy import ActionThresholds
from promptweir.core.verdict import Evidence, Threat
from promptweir.screen.normalize import NormalizedText


@dataclass(slots=True)
class CheckContext:
    """The options, window count and timings of one check, shared by all of its segments."""

    max_windows: int | None = None
    single_threaded: bool = False  # set in a batch, where other inputs occupy the other cores
    all_spans: bool = False
    window_count: int = 0
    timings_ms: dict[str, float] = field(default_factory=dict)
    _last_timestamp: float = field(default_factory=time.perf_counter)

    def record_timing(self, stage_name: str) -> None:
        """Add the time since the previous call to `timings_ms[stage_name]`."""
        timestamp = time.perf_counter()
        self.timings_ms[stage_name] = self.timings_ms.get(stage_name, 0.0) + 1e3 * (timestamp - self._last_timestamp)
        self._last_timestamp = timestamp

    def count_window(self) -> None:
        self.window_count += 1
        if self.max_windows is not None and self.window_count > self.max_windows:
            raise InputTooLargeError(
                f"The input needs more than {self.max_windows:,} encoder windows. Send less, or raise max_windows."
            )


@dataclass(slots=True)  # not frozen: every check creates these, and freezing triples the construction time
class DetectorInput:
    text: str
    normalized_texts: list[NormalizedText]
    role: Role
    thresholds: Mapping[Threat, ActionThresholds]
    """Has an entry for each enabled threat."""


@dataclass(slots=True)
class ThreatScore:
    threat: Threat
    score: float
    build_evidence: Callable[[], Evidence] | None = None  # called only if the score is flagged


class TextDetector(Protocol):
    def score_input(self, detector_input: DetectorInput, context: CheckContext) -> Iterator[list[ThreatScore]]:
        """Lazily yield the scores of each step, such as a window, so that the caller can stop at the first block."""
