"""HTTP errors, in the envelope that the client's SDK expects. They never quote the request."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

from promptweir.core.errors import CheckError, InputTooLargeError, PromptweirError
from promptweir.formats import WireFormat, select_wire_format

ID_HEADER = "x-promptweir-id"
NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
"""FastAPI's own telemetry exports exception messages, which can quote a prompt."""


class HttpError(PromptweirError):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        verdict_id: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.verdict_id = status, code, verdict_id
        self.headers = {**(headers or {}), **({ID_HEADER: verdict_id} if verdict_id else {})}

    def build_body(self, wire_format: WireFormat) -> dict[str, Any]:
        return wire_format.build_error(self.status, self.code, str(self), self.verdict_id)

    def build_response(self, path: str) -> JSONResponse:
        return JSONResponse(self.build_body(select_wire_format(path)), self.status, self.headers)


def create_invalid_request_error(message: str) -> HttpError:
    return HttpError(400, "invalid_request", message)


def create_too_large_error(message: str) -> HttpError:
    return HttpError(413, "request_too_large", message)


def create_blocked_error(verdict_id: str) -> HttpError:
    return HttpError(
        400,
        "content_filter",
        f"The request was blocked by the content filter (id {verdict_id}).",
        verdict_id=verdict_id,
    )


class OverloadedError(CheckError):
    """A queue or a memory limit is full."""


def convert_check_error(error: CheckError, verdict_id: str | None = None) -> HttpError:
    if isinstance(error, InputTooLargeError):
        return HttpError(413, "request_too_large", str(error), verdict_id=verdict_id)
    code = "overloaded" if isinstance(error, OverloadedError) else "check_failed"
    return HttpError(503, code, str(error), verdict_id=verdict_id, headers={"retry-after": "1"})
