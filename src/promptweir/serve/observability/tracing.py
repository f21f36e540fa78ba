"""Exports one OpenTelemetry span for each decision. This module is imported only if `serve.otlp_endpoint` is set."""

import os
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_ATTRIBUTE_FIELDS = ("id", "stage", "policy", "action", "enforced", "shadow", "score", "category", "model_version")


class DecisionTracer:
    """Has its own provider, so that it enables no other library's instrumentation, which might export prompts."""

    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({SERVICE_NAME: os.environ.get("OTEL_SERVICE_NAME") or "promptweir"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        url = endpoint.removesuffix("/v1/traces") + "/v1/traces"
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer("promptweir")

    def record_span(self, record: Mapping[str, Any], traceparent: str) -> None:
        """`record` is a decision log record. The span ends now, and has the duration of the check."""
        end_time_ns = time.time_ns()
        attributes = {f"promptweir.{name}": record[name] for name in _ATTRIBUTE_FIELDS if record[name] is not None}
        span = self._tracer.start_span(
            f"promptweir.{record['stage']}",
            TraceContextTextMapPropagator().extract({"traceparent": traceparent}),
            SpanKind.SERVER,
            attributes | {"http.route": record["route"]},
            start_time=end_time_ns - int(1e6 * (record["duration_ms"] or 0)),
        )
        if record["error"]:
            span.set_status(StatusCode.ERROR, record["error"])
        span.end(end_time_ns)

    def close(self) -> None:
        """Blocks until the buffered spans are exported, or the exporter times out."""
        self._provider.shutdown()
