"""Prometheus metrics, summed over the workers."""

import os
from collections.abc import Callable, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from promptweir.core.verdict import Verdict

MULTIPROCESS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class ServiceMetrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._decisions = self._create_counter(
            "decisions", "Verdicts, by enforcement action.", "route", "stage", "action", "enforced", "model", "policy"
        )
        self._blocks = self._create_counter("blocks", "Block verdicts, enforced or not.", "category", "policy")
        self._unchecked_parts = self._create_counter("unchecked_parts", "Parts that could not be read, such as images.")
        self.redactions = self._create_counter(
            "redactions", "Redacted tool results and documents, and dropped tools.", "action", "policy"
        )
        self.http_errors = self._create_counter("refusals", "HTTP errors that the service returned, by code.", "code")
        self.upstream_responses = self._create_counter("upstream_responses", "Replies from the upstream.", "status")
        self.dropped_records = self._create_counter(
            "dropped_records", "Log lines and alerts that could not be delivered.", "sink"
        )
        self._check_seconds = Histogram(
            "promptweir_check_seconds", "Time to a verdict.", ["route"], registry=self._registry, buckets=_BUCKETS_S
        )

    def _create_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"promptweir_{name}", description, labels, registry=self._registry)

    def count_decision(
        self, route: str, stage: str, action: str, enforced: str, verdict: Verdict, elapsed_s: float | None
    ) -> None:
        self._decisions.labels(route, stage, action, enforced, verdict.model_version, verdict.policy).inc()
        if action == "block":
            self._blocks.labels(verdict.category or "none", verdict.policy).inc()
        if verdict.unchecked:
            self._unchecked_parts.inc(len(verdict.unchecked))
        if elapsed_s is not None:
            self._check_seconds.labels(route).observe(elapsed_s)

    def render_text(self, gauges: Mapping[str, Callable[[], float]]) -> bytes:
        is_multiprocess = MULTIPROCESS_DIRECTORY_VARIABLE in os.environ
        registry = CollectorRegistry()
        for name, read_value in gauges.items():
            description = name.replace("_", " ").capitalize()
            Gauge(f"promptweir_{name}", description, registry=None if is_multiprocess else registry).set(read_value())
        if is_multiprocess:
            MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry) + (b"" if is_multiprocess else generate_latest(self._registry))
