"""The parts of the OpenAPI schema that FastAPI cannot infer, because the middleware and `HttpError` produce them."""

from typing import Any

from fastapi import FastAPI

from promptweir.core.settings import Settings
from promptweir.core.verdict import Action, Verdict
from promptweir.formats import select_wire_format
from promptweir.serve.errors import HttpError, create_too_large_error

_EXAMPLE_RESULT = Verdict(
    action=Action.ALLOW,
    score=0.01,
    scores={"attack": 0.01, "harmful": 0.0, "toxic": 0.0},
    model_version="1.0.0",
    id="64e7c58842eda774cb986d38",
).to_dict()
_KEY_ERROR = HttpError(401, "invalid_api_key", "The API key is missing or unknown.")
_POST_ERRORS = (
    HttpError(400, "invalid_request", "The body is not valid JSON, or a field is invalid."),
    HttpError(403, "unknown_host", "The Host or Origin header is not allowed."),
    HttpError(408, "timeout", "The body did not arrive in time."),
    create_too_large_error("The request is over a size limit."),
    HttpError(415, "unsupported_media_type", "The body is not UTF-8 JSON."),
    HttpError(429, "rate_limit_exceeded", "The client is over its rate limit."),
    HttpError(503, "check_failed", "The check failed, or the service is overloaded. Treat this as a block."),
)


def extend_openapi_schema(app: FastAPI, settings: Settings) -> None:
    """Add the examples, the error responses and the security scheme when the schema is first requested."""
    generate_schema = app.openapi
    has_api_key = bool(settings.list_api_keys())

    def get_schema() -> dict[str, Any]:
        schema = generate_schema()  # FastAPI caches it, so the changes below must be idempotent
        # FastAPI would remove the null values from examples that the models declare.
        schema["components"]["schemas"]["CheckResult"]["examples"] = [_EXAMPLE_RESULT]
        schema["components"]["schemas"]["BatchResult"]["examples"] = [{"results": [_EXAMPLE_RESULT]}]
        if has_api_key:
            schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            schema["security"] = [{"key": []}]
        for path, operations in schema["paths"].items():
            for error in (*_POST_ERRORS, *[_KEY_ERROR] * has_api_key) if "post" in operations else ():
                content = {"application/json": {"example": error.build_body(select_wire_format(path))}}
                operations["post"]["responses"][str(error.status)] = {"description": str(error), "content": content}
        return schema

    app.openapi = get_schema  # type: ignore[method-assign]
