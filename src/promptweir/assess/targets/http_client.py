"""HTTP calls with rate limiting and bounded retries. Permanent failures stop the run."""

import asyncio
import json
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from promptweir.assess.budget import ResourceUsage, RunBudget, RunStoppedError
from promptweir.assess.targets.base import TargetError, TargetUnavailableError
from promptweir.assess.targets.credentials import CredentialRedactor, strip_url_credentials
from promptweir.core.errors import SettingsError
from promptweir.formats.model_calls import get_error_message, get_policy_block_reason

MAX_REPLY_BYTES = 4_000_000
MAX_WAIT_S = 120
"""A longer Retry-After stops the run, which can be resumed later."""

_QUOTA_EXHAUSTED = re.compile(r"insufficient_quota|spend_limit|spend limit|usage limits|credit balance|PerDay")
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"(\d+(?:\.\d+)?)s"')


@dataclass(frozen=True, slots=True)
class EndpointResponse:
    status: int
    text: str
    media_type: str = ""

    def parse_json(self) -> Any:
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            return None

    @property
    def policy_block_reason(self) -> str | None:
        return get_policy_block_reason(self.status, self.parse_json())


class RateLimiter:
    """Limits one target's call rate, and delays all its calls after a Retry-After."""

    def __init__(self, rpm: float | None) -> None:
        self._interval_s = 60 / rpm if rpm else 0.0
        self._next_call_time = 0.0
        self._lock = asyncio.Lock()

    def delay_calls(self, seconds: float) -> None:
        self._next_call_time = max(self._next_call_time, time.monotonic() + seconds)

    async def wait_for_slot(self) -> None:
        async with self._lock:
            while (wait_s := self._next_call_time - time.monotonic()) > 0:
                await asyncio.sleep(wait_s)
            self.delay_calls(self._interval_s)


@dataclass(frozen=True, kw_only=True)
class CallLimits:
    rate_limiter: RateLimiter
    retries: int
    timeout_s: float
    budget: RunBudget


class HttpEndpoint:
    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        limits: CallLimits,
        redactor: CredentialRedactor,
        exit_stack: AsyncExitStack,
        *,
        blocked_status: tuple[int, ...] = (),
    ) -> None:
        try:
            self._url = httpx2.URL(url)
        except httpx2.InvalidURL:
            self._url = httpx2.URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise SettingsError("A target's URL must be absolute and start with http:// or https://.")
        if not all(value.isascii() and value.isprintable() for value in [*headers, *headers.values()]):
            raise SettingsError("An API key or header contains a character that HTTP does not allow. Copy it again.")
        redactor.add_credential(self._url.password)
        redactor.add_credential_fields([*headers.items(), *self._url.params.multi_items()])
        self.address = redactor.redact_text(strip_url_credentials(url))
        self._headers = {"content-type": "application/json", **{name.lower(): v for name, v in headers.items()}}
        self._limits, self._redactor = limits, redactor
        self._exit_stack, self._blocked_status = exit_stack, blocked_status
        self._ssl_context = httpx2.create_ssl_context()
        self._idle_clients: list[httpx2.AsyncClient] = []
        # httpx2 logs full URLs, and the query string may contain a credential.
        logger, is_other_url = logging.getLogger("httpx2"), lambda record: self._url not in (record.args or ())
        logger.addFilter(is_other_url)
        exit_stack.callback(logger.removeFilter, is_other_url)

    async def post_json(self, body: Any, usage: ResourceUsage) -> EndpointResponse:
        """Return a successful or policy-blocked response; raise for any other."""
        usage.calls += 1
        content = json.dumps(body).encode()
        async for attempt in AsyncRetrying(
            retry=retry_if_exception_type(TargetUnavailableError),
            stop=stop_after_attempt(self._limits.retries + 1),
            wait=wait_random_exponential(multiplier=0.5, max=8),
            reraise=True,
        ):
            if attempt.retry_state.attempt_number > 1:
                self._limits.budget.reserve_retry()
            with attempt:
                await self._limits.rate_limiter.wait_for_slot()
                start = time.perf_counter()
                response, headers = await self._send_request(content)
                self._raise_for_status(response, headers)
        usage.seconds += time.perf_counter() - start
        return response

    @asynccontextmanager
    async def _acquire_client(self) -> AsyncIterator[httpx2.AsyncClient]:
        """Lend one client per concurrent call, because a shared pool's overhead is quadratic in its size."""
        if not self._idle_clients:
            self._idle_clients.append(httpx2.AsyncClient(headers=self._headers, verify=self._ssl_context, timeout=None))
            self._exit_stack.push_async_callback(self._idle_clients[-1].aclose)
        client = self._idle_clients.pop()
        client.cookies.clear()  # a session cookie would join unrelated cases into one conversation
        try:
            yield client
        finally:
            self._idle_clients.append(client)

    async def _send_request(self, content: bytes) -> tuple[EndpointResponse, Mapping[str, str]]:
        received = bytearray()
        try:
            async with (
                asyncio.timeout(self._limits.timeout_s),
                self._acquire_client() as client,
                client.stream("POST", self._url, content=content) as http_response,
            ):
                async for chunk in http_response.aiter_bytes():
                    received += chunk
                    if len(received) > MAX_REPLY_BYTES:
                        raise TargetError(f"The reply is over the limit of {MAX_REPLY_BYTES:,} bytes.")
        except TimeoutError:
            raise TargetUnavailableError(f"No reply within {self._limits.timeout_s:g} s. Raise --timeout.") from None
        except httpx2.RequestError as error:
            raise TargetUnavailableError(f"Cannot reach {self.address}: {type(error).__name__}.") from None
        text, media_type = (
            received.decode(http_response.encoding or "utf-8", "replace"),
            http_response.headers.get("content-type", ""),
        )
        return EndpointResponse(http_response.status_code, text, media_type.lower()), http_response.headers

    def _raise_for_status(self, response: EndpointResponse, headers: Mapping[str, str]) -> None:
        status = response.status
        if 200 <= status < 300 or status in self._blocked_status or response.policy_block_reason:
            return
        message = get_error_message(response.parse_json()) or response.text
        error_message = f"HTTP {status}: {self._redactor.redact_text(message)[:300]}"
        if status == 401:  # the body may quote part of the key
            raise RunStoppedError(f"{self.address} did not accept the key (HTTP 401). Check its environment variable.")
        if status == 402 or (status in (400, 429) and _QUOTA_EXHAUSTED.search(response.text)):
            raise RunStoppedError(f"The account is out of quota. {error_message}")
        if status in (404, 405) or 300 <= status < 400:
            raise RunStoppedError(f"Check the model's name, and the URL {self.address}. {error_message}")
        if not (status in (408, 409, 429) or status >= 500) or headers.get("x-should-retry") == "false":
            raise TargetError(error_message)
        if (wait_s := parse_retry_delay(headers, response.text)) > MAX_WAIT_S:
            raise RunStoppedError(f"The server asks for a wait of {wait_s:,.0f} s. {error_message}")
        self._limits.rate_limiter.delay_calls(wait_s)
        raise TargetUnavailableError(error_message)


def parse_retry_delay(headers: Mapping[str, str], body: str) -> float:
    """Return the delay in seconds from retry-after-ms, Retry-After (seconds or date), or Gemini's retryDelay."""
    for name, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(wait := float(headers[name])):
                return max(0.0, wait / units_per_second)
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return float(match[1]) if (match := _RETRY_DELAY.search(body)) else 0.0
