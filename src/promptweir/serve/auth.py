"""Access control: API keys, Host and Origin validation, and rate limits."""

import hmac
import math
import time

from cachetools import LRUCache
from starlette.datastructures import Headers
from starlette.types import Scope

from promptweir.core.errors import SettingsError
from promptweir.core.settings import Settings
from promptweir.core.settings.serve import MIN_KEY_CHARS, is_loopback
from promptweir.core.verdict import DEFAULT_POLICY_NAME
from promptweir.formats import API_PATH_PREFIXES
from promptweir.serve.errors import HttpError

KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key", "x-promptweir-key")
_HEALTH_SEGMENTS = ("healthz", "readyz")
_PUBLIC_SEGMENTS = (*_HEALTH_SEGMENTS, "docs", "openapi.json", "static-offline-docs", "review")
"""First path segments that need no API key. The review page has its own login."""
_MAX_RATE_LIMITED_CLIENTS = 10_000


def require_key_for_non_loopback_host(settings: Settings) -> None:
    keys = [key.get_secret_value() for key, _ in settings.list_api_keys()]
    if not is_loopback(settings.serve.host) and min(map(len, keys), default=0) < MIN_KEY_CHARS:
        raise SettingsError(
            f"Listening on {settings.serve.host} needs an API key of {MIN_KEY_CHARS} characters or more. "
            "Set PROMPTWEIR_SERVE__API_KEY."
        )


class AccessControl:
    def __init__(self, settings: Settings) -> None:
        serve = settings.serve
        self._api_keys = [key.get_secret_value().encode() for key, _ in settings.list_api_keys()]
        self._policy_names = [name for _, name in settings.list_api_keys()]
        self._allowed_hosts = {_parse_hostname(host) for host in (serve.host, *serve.allowed_hosts)}
        self._allowed_origins = {origin.lower() for origin in serve.allowed_origins}
        self._rate_limiter = ClientRateLimiter(serve.max_requests_per_s)

    def authorize_request(self, scope: Scope) -> str:
        """Return the name of the API key's policy, or raise `HttpError`.

        The key is removed from `scope`, so that it is never sent upstream.
        """
        headers, first_segment = Headers(scope=scope), scope["path"].lstrip("/").partition("/")[0]
        self._validate_host_and_origin(scope, headers, first_segment)
        key_index = None
        for name in KEY_HEADERS if self._api_keys else ():
            if (matched_index := self._find_key_index(headers.get(name, ""))) is not None:
                if key_index is not None and self._policy_names[key_index] != self._policy_names[matched_index]:
                    raise HttpError(401, "invalid_api_key", "The headers hold the API keys of two policies. Send one.")
                key_index = matched_index
                scope["headers"] = [header for header in scope["headers"] if header[0] != name.encode()]
        if first_segment not in _HEALTH_SEGMENTS:
            client_id = f"key {key_index}" if key_index is not None else (scope.get("client") or ("",))[0]
            self._rate_limiter.consume_token(client_id)
        if self._api_keys and key_index is None and first_segment not in _PUBLIC_SEGMENTS and scope["path"] != "/":
            message = "Send the service's API key, as Authorization: Bearer KEY or as x-api-key."
            raise HttpError(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})
        return DEFAULT_POLICY_NAME if key_index is None else self._policy_names[key_index]

    def _validate_host_and_origin(self, scope: Scope, headers: Headers, first_segment: str) -> None:
        """The Host header exposes DNS rebinding, and the Origin header exposes cross-site requests."""
        host = headers.get("host", "").lower()
        hostname, server_address = _parse_hostname(host), (scope.get("server") or ("",))[0]
        if not (is_loopback(hostname) or hostname in self._allowed_hosts or hostname == server_address):
            raise HttpError(403, "unknown_host", "Unknown Host header. Add the name to serve.allowed_hosts.")
        if (origin := headers.get("origin")) is None:
            is_api_path = f"/{first_segment}/" in API_PATH_PREFIXES
            is_cross_origin = is_api_path and headers.get("sec-fetch-site") in ("cross-site", "same-site")
        else:
            is_cross_origin = origin.lower() not in (*self._allowed_origins, f"http://{host}", f"https://{host}")
        if is_cross_origin:
            raise HttpError(403, "unknown_origin", "Unknown Origin header. Add it to serve.allowed_origins.")

    def _find_key_index(self, header_value: str) -> int | None:
        token = (header_value[7:] if header_value[:7].lower() == "bearer " else header_value).strip().encode("latin-1")
        return next((index for index, key in enumerate(self._api_keys) if hmac.compare_digest(token, key)), None)


def _parse_hostname(host: str) -> str:
    hostname, colon, port = host.lower().rpartition(":")
    has_port = colon and port.isdigit() and (hostname.endswith("]") or ":" not in hostname)
    return (hostname if has_port else host.lower()).strip("[]")


class ClientRateLimiter:
    """A token bucket for each client. Its capacity is one second of requests."""

    def __init__(self, requests_per_s: float) -> None:
        self._requests_per_s, self._capacity = requests_per_s, max(1.0, requests_per_s)
        self._buckets: LRUCache[str, tuple[float, float]] = LRUCache(_MAX_RATE_LIMITED_CLIENTS)

    def consume_token(self, client_id: str) -> None:
        now = time.monotonic()
        token_count, updated_at = self._buckets.get(client_id, (self._capacity, now))
        token_count = min(self._capacity, token_count + (now - updated_at) * self._requests_per_s)
        self._buckets[client_id] = (token_count - 1 if token_count >= 1 else token_count, now)
        if token_count < 1:
            headers = {"retry-after": str(math.ceil((1 - token_count) / self._requests_per_s))}
            message = f"Over {self._requests_per_s:g} requests a second."
            raise HttpError(429, "rate_limit_exceeded", message, headers=headers)
