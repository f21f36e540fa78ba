"""The HTTP server to which requests are forwarded."""

import re
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from urllib.parse import urlencode, urlsplit

import httpx2
from starlette.requests import Request

from promptweir.core.settings.serve import ServeSettings
from promptweir.formats import GEMINI, WIRE_FORMATS, WireFormat, select_wire_format
from promptweir.serve.auth import KEY_HEADERS
from promptweir.serve.errors import HttpError
from promptweir.serve.proxy.screening import ScreenedRequest
from promptweir.serve.proxy.upstream import UpstreamReply

RawHeaders = list[tuple[bytes, bytes]]

_CONNECT_TIMEOUT_S = 10
_HOP_BY_HOP_HEADERS = frozenset(
    b"connection keep-alive te trailer transfer-encoding upgrade content-length content-encoding".split()
)
_DROPPED_REQUEST_HEADER = re.compile(
    rb"host|expect|accept-encoding|cookie|origin|referer|.*method.*|(proxy|x-promptweir)-.*"
)
_DROPPED_RESPONSE_HEADER = re.compile(
    rb"date|server|set-cookie|alt-svc|strict-transport-security|(proxy|access-control)-.*"
)
_ALLOWED_QUERY_PARAMETER = re.compile(r"beta=true|api-version=[0-9-]{0,10}(v1|preview|-preview)?|alt=sse|key=[\w.-]+")
_METHOD_OVERRIDE_PARAMETER = re.compile(r"[^=]*method", re.IGNORECASE)
_API_PATH_SUFFIX = re.compile(r"(/openai)?(/v1(alpha|beta)?)?(/openai)?\Z")
_AZURE_CLASSIC_PATH = re.compile(r"/openai/(?!v1/)")


class HttpUpstream:
    wire_formats: Sequence[WireFormat] = WIRE_FORMATS
    has_probe = False

    def __init__(self, settings: ServeSettings) -> None:
        assert settings.upstream
        self._base_url, self._api_key = settings.upstream, settings.upstream_api_key
        self._root_url = _remove_api_path(settings.upstream)
        self._timeout = httpx2.Timeout(settings.upstream_timeout_s, connect=_CONNECT_TIMEOUT_S).as_dict()
        self._client = httpx2.AsyncClient(limits=httpx2.Limits(max_connections=None, max_keepalive_connections=100))

    async def send_chat_request(self, request: Request, screened: ScreenedRequest) -> UpstreamReply:
        """Query parameters that could contain unchecked text are dropped."""
        query_parameters = filter(_ALLOWED_QUERY_PARAMETER.fullmatch, _encode_query_parameters(request))
        return UpstreamReply(await self._send_request(request, query_parameters, screened.serialized_body))

    async def send_unchecked_request(self, request: Request) -> httpx2.Response:
        """The caller closes the response."""
        body = b"" if request.method == "GET" else await request.body()
        query_parameters = filterfalse(_METHOD_OVERRIDE_PARAMETER.match, _encode_query_parameters(request))
        return await self._send_request(request, query_parameters, body)

    async def close(self) -> None:
        await self._client.aclose()

    async def _send_request(self, request: Request, query_parameters: Iterable[str], body: bytes) -> httpx2.Response:
        query = "&".join(item for item in query_parameters if not (self._api_key and item.startswith("key=")))
        url = self._build_url(request.scope["path"]) + (f"?{query}" if query else "")
        # `client.build_request` would add one caller's cookies to the next caller's request.
        upstream_request = httpx2.Request(
            request.method,
            url,
            headers=self._build_headers(request),
            content=body,
            extensions={"timeout": self._timeout},
        )
        try:
            response = await self._client.send(upstream_request, stream=True)
        except httpx2.HTTPError as error:
            raise convert_upstream_error(error) from None
        if response.has_redirect_location:  # a client would follow it with its original, unchecked request
            await response.aclose()
            raise HttpError(502, "upstream_error", "The upstream sent a redirect. Set --upstream to its final URL.")
        return response

    def _build_url(self, path: str) -> str:
        """The base URL replaces the "/v1" of an OpenAI or Anthropic path. Any other path is appended to its root."""
        if path.startswith("/v1/") and not GEMINI.matches_path(path):
            return self._base_url + path.removeprefix("/v1")
        return self._root_url + path

    def _build_headers(self, request: Request) -> RawHeaders:
        headers = _filter_headers(request.headers.raw, _DROPPED_REQUEST_HEADER)
        if self._api_key is None:
            return headers
        path, api_key = request.scope["path"], self._api_key.get_secret_value()
        name, value = select_wire_format(path, request.headers.keys()).build_auth_header(api_key)
        if _AZURE_CLASSIC_PATH.match(path):  # there, a bearer token must be an Entra token
            name, value = "api-key", api_key
        headers = [header for header in headers if header[0].decode() not in KEY_HEADERS]
        return [*headers, (name.encode(), value.encode())]


def filter_response_headers(response: httpx2.Response) -> RawHeaders:
    return _filter_headers(response.headers.raw, _DROPPED_RESPONSE_HEADER)


def convert_upstream_error(error: Exception) -> HttpError:
    if isinstance(error, httpx2.TimeoutException):
        return HttpError(504, "upstream_timeout", "The upstream timed out. See serve.upstream_timeout_s.")
    return HttpError(502, "upstream_error", f"The call to the upstream failed with {type(error).__name__}.")


def _remove_api_path(base_url: str) -> str:
    """Remove a final "/v1", "/openai/v1" or "/v1beta/openai". A gateway's own path prefix is retained."""
    url = urlsplit(base_url)
    return url._replace(path=_API_PATH_SUFFIX.sub("", url.path)).geturl()


def _encode_query_parameters(request: Request) -> list[str]:
    return [urlencode([parameter]) for parameter in request.query_params.multi_items()]


def _filter_headers(headers: Iterable[tuple[bytes, bytes]], dropped_name: re.Pattern[bytes]) -> RawHeaders:
    """Drop hop-by-hop headers, including those that `Connection` lists, and those that match `dropped_name`."""
    headers = [(name.lower(), value) for name, value in headers]
    hop_by_hop_names = _HOP_BY_HOP_HEADERS.union(
        token.strip().lower() for name, value in headers if name == b"connection" for token in value.split(b",")
    )
    return [(name, value) for name, value in headers if not (name in hop_by_hop_names or dropped_name.fullmatch(name))]
