"""The ASGI application factory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi.responses import RedirectResponse
from fastapi_offline import FastAPIOffline
from starlette.middleware.cors import CORSMiddleware

from promptweir.core.settings import Settings
from promptweir.serve import review
from promptweir.serve.auth import require_key_for_non_loopback_host
from promptweir.serve.errors import NO_TELEMETRY, HttpError
from promptweir.serve.guard_manager import GuardManager
from promptweir.serve.middleware import AdmissionMiddleware
from promptweir.serve.observability import DecisionRecorder
from promptweir.serve.openapi import extend_openapi_schema
from promptweir.serve.proxy.http_upstream import HttpUpstream
from promptweir.serve.proxy.local_upstream import LocalModelUpstream
from promptweir.serve.proxy.routes import ProxyRoutes
from promptweir.serve.proxy.screening import RequestScreener
from promptweir.serve.routes.check import CheckRoutes
from promptweir.serve.routes.health import mount_health_routes
from promptweir.serve.routes.litellm import LiteLLMRoutes


def create_app(settings: Settings | None = None) -> FastAPI:
    """Load and self-test the models, and return an application that is ready to serve."""
    return build_app(settings or Settings.load())


def build_app(settings: Settings, previous_app: FastAPI | None = None) -> FastAPI:
    """The result inherits the metrics, labeled allowlist entries and local model of `previous_app`."""
    previous_state = previous_app.state if previous_app else None
    settings = review.resolve_model_setting(settings)
    serve = settings.serve
    require_key_for_non_loopback_host(settings)
    guard_manager = GuardManager(settings)
    if previous_state and settings.review.enabled:
        guard_manager.replace_labeled_entries(previous_state.guard_manager.labeled_expiries)
    previous_upstream = previous_state.upstream if previous_state else None
    upstream = (
        HttpUpstream(serve)
        if serve.upstream
        else LocalModelUpstream(guard_manager, previous_upstream)
        if serve.llm
        else None
    )
    decision_recorder = DecisionRecorder(
        guard_manager, previous_state.decision_recorder.metrics if previous_state else None
    )
    request_screener = RequestScreener(guard_manager)

    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with AsyncExitStack() as exit_stack:
            review_context.__enter__()  # its exit joins threads, which must not block the event loop during a reload
            exit_stack.push_async_callback(asyncio.to_thread, review_context.__exit__, None, None, None)
            await exit_stack.enter_async_context(decision_recorder.run_sinks())
            exit_stack.callback(guard_manager.close)
            if upstream:
                exit_stack.push_async_callback(upstream.close)
            yield

    app: FastAPI = FastAPIOffline(
        title="promptweir",
        summary="Checks prompts for jailbreaks, prompt injection and harmful requests.",
        version=version("promptweir"),
        redoc_url=None,
        lifespan=manage_lifespan,
        telemetry=NO_TELEMETRY,
    )
    app.state.guard_manager, app.state.decision_recorder, app.state.upstream = (
        guard_manager,
        decision_recorder,
        upstream,
    )
    CheckRoutes(guard_manager, decision_recorder).mount_routes(app)
    LiteLLMRoutes(guard_manager, decision_recorder, request_screener).mount_routes(app)
    if upstream:
        ProxyRoutes(guard_manager, decision_recorder, request_screener, upstream).mount_routes(app)
    if not serve.upstream:
        app.add_api_route("/v1/{rest:path}", _reject_unknown_route, methods=["GET", "POST"], include_in_schema=False)
    mount_health_routes(app, guard_manager, decision_recorder.metrics)
    app.add_api_route("/", _redirect_to_docs, include_in_schema=False)
    app.add_api_route("/", _handle_heartbeat, methods=["HEAD"], include_in_schema=False)
    extend_openapi_schema(app, settings)
    review_context = review.mount_review_routes(app, settings, guard_manager)
    app.add_middleware(AdmissionMiddleware, settings=settings, decision_recorder=decision_recorder)
    if serve.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=serve.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app


async def _reject_unknown_route() -> None:
    raise HttpError(404, "not_found", "No such route; see /docs. To proxy a provider, start with --upstream URL.")


async def _handle_heartbeat() -> Response:
    """Ollama's command line sends `HEAD /` before each command."""
    return Response()


async def _redirect_to_docs() -> Response:
    return RedirectResponse("docs")
