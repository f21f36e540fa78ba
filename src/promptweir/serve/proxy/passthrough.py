"""Every API route that the proxy does not check. It is closed unless it is open by default or in `open_routes`."""

import re
from collections.abc import Iterable

from fastapi import FastAPI, Request, Response

from promptweir.formats import API_PATH_PREFIXES
from promptweir.formats.gemini import API_VERSIONS
from promptweir.serve.errors import HttpError
from promptweir.serve.observability import DecisionRecorder
from promptweir.serve.proxy.http_upstream import HttpUpstream
from promptweir.serve.proxy.responses import ForwardedResponse

_DEFAULT_OPEN_ROUTES = (
    *(f"GET /{prefix}/models{suffix}" for prefix in (*API_VERSIONS, "openai", "openai/v1") for suffix in ("", "/*")),
    *("GET /v1/models/*/*", "GET /api/tags", "GET /api/ps", "GET /api/version", "POST /api/show"),
    *(f"POST /{prefix}/responses/input_tokens" for prefix in ("v1", "openai", "openai/v1")),
    *(f"POST /{prefix}/embeddings" for prefix in ("v1", "openai/v1", "openai/deployments/*", "api")),
    *("POST /v1/messages/count_tokens", "POST /api/embed"),
    *(
        f"POST /{version}/models/*:{method}"
        for version in API_VERSIONS
        for method in ("countTokens", "embedContent", "batchEmbedContents")
    ),
)
"""Model listings, token counting and embeddings. Their text reaches no generating model."""
MODEL_SEGMENT = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
"""A model's name in a path. It has no colon, because that starts the method in Gemini's paths."""
_PATH_SEGMENT = r"\w[\w.:-]*"  # excludes "..", and every character that is special in a URL


class PassthroughRoutes:
    def __init__(self, upstream: HttpUpstream, open_routes: Iterable[str], decision_recorder: DecisionRecorder) -> None:
        self._upstream, self._decision_recorder = upstream, decision_recorder
        patterns = (
            re.escape(route).replace(r"\*:", f"{MODEL_SEGMENT}:").replace(r"\*", _PATH_SEGMENT)
            for route in (*_DEFAULT_OPEN_ROUTES, *open_routes)
        )
        self._open_route = re.compile("|".join(patterns), re.ASCII)

    def mount_routes(self, app: FastAPI) -> None:
        methods = ["GET", "POST", "PUT", "PATCH", "DELETE"]
        for prefix in API_PATH_PREFIXES:
            app.add_api_route(prefix + "{rest:path}", self._forward_request, methods=methods, include_in_schema=False)

    async def _forward_request(self, request: Request) -> Response:
        if not self._open_route.fullmatch(f"{request.method} {request.scope['path']}"):
            raise HttpError(
                403,
                "route_closed",
                "This route is closed, because its requests would not be checked. "
                "Compare the client's base URL with the checked routes, which /docs lists.",
            )
        upstream_response = await self._upstream.send_unchecked_request(request)
        self._decision_recorder.metrics.upstream_responses.labels(upstream_response.status_code).inc()
        return ForwardedResponse(upstream_response, upstream_response.aiter_bytes())
