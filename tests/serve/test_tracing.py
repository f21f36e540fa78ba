import httpx2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.responses import Response

from promptweir import Settings
from promptweir.serve.app import create_app
from tests.serve.servers import ATTACK, run_server

TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def run_traced_check(provider, tmp_path, **serve):
    """Return the verdict. Shutdown exports the buffered spans to `provider`, which acts as the collector."""

    async def acknowledge_export(_request):
        return Response(media_type="application/x-protobuf")

    provider.response_handler = acknowledge_export
    with run_server(create_app(Settings(serve={"decision_log": tmp_path / "log", **serve}))) as url:
        headers = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01"}
        return httpx2.post(f"{url}/v1/check?{ATTACK}", json={"text": ATTACK}, headers=headers, timeout=200).json()


def test_span_has_parent_and_decision_but_no_text(provider, tmp_path):
    verdict = run_traced_check(provider, tmp_path, otlp_endpoint=provider.url)
    (request,) = provider.received
    (span,) = ExportTraceServiceRequest.FromString(request.data).resource_spans[0].scope_spans[0].spans
    assert (request.path, span.trace_id.hex(), span.parent_span_id.hex()) == ("/v1/traces", TRACE_ID, PARENT_ID)
    attributes = {attribute.key: attribute.value.string_value for attribute in span.attributes}
    expected = {"promptweir.id": verdict["id"], "promptweir.action": "block", "promptweir.policy": "default"}
    assert expected.items() <= attributes.items() and span.end_time_unix_nano > span.start_time_unix_nano
    assert b"MARMALADE" not in request.data


def test_otel_variables_do_not_enable_tracing(provider, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", provider.url)
    assert run_traced_check(provider, tmp_path)["blocked"] and not provider.received
