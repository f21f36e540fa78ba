"""The interface of the model behind the proxy."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import httpx2
from starlette.requests import Request

from promptweir.core.verdict import Verdict
from promptweir.formats import WireFormat
from promptweir.serve.proxy.screening import ScreenedRequest


class UpstreamReply(NamedTuple):
    response: httpx2.Response
    """The body is unread. The caller closes the response, which stops the generation."""
    probe_verdict: Verdict | None = None


class Upstream(Protocol):
    wire_formats: Sequence[WireFormat]
    has_probe: bool
    """Whether each reply has a `probe_verdict`, which then supersedes the screen's verdict."""

    async def send_chat_request(self, request: Request, screened: ScreenedRequest) -> UpstreamReply:
        """Raises `HttpError` if the upstream fails, and `CheckError` if its probe does."""

    async def close(self) -> None: ...
