"""Health checks and Prometheus metrics."""

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST

from promptweir.enforcement.decision import is_shadow_mode
from promptweir.serve.guard_manager import GuardManager
from promptweir.serve.observability.metrics import ServiceMetrics


def mount_health_routes(app: FastAPI, guard_manager: GuardManager, metrics: ServiceMetrics) -> None:
    # `name` fixes each operation's id in the OpenAPI schema, from which users generate clients.
    @app.get("/healthz", tags=["Operate"], name="alive")
    async def get_liveness() -> dict[str, str]:
        """The process responds to requests."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["Operate"], name="ready")
    async def get_readiness() -> dict[str, str | bool]:
        """The model has loaded, blocked a known attack and allowed a harmless question."""
        is_shadow = is_shadow_mode(guard_manager.settings.serve)
        return {"status": "ready", "model_version": guard_manager.guard.model_version, "shadow": is_shadow}

    @app.get("/metrics", tags=["Operate"], name="metrics", response_class=Response)
    def get_metrics() -> Response:
        """Metrics in the Prometheus text format."""
        return Response(metrics.render_text(guard_manager.gauges), media_type=CONTENT_TYPE_LATEST)
