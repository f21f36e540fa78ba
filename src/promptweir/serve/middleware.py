"""ASGI middleware for every request: access control, body limits, cancellation and error responses."""

import asyncio
import logging
import traceback

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from promptweir.core.errors import CheckError, RequestFormatError
from promptweir.core.settings import Settings
from promptweir.formats import API_PATH_PREFIXES
from promptweir.serve.auth import AccessControl
from promptweir.serve.compression import decompress_body
from promptweir.serve.errors import (
    HttpError,
    OverloadedError,
    convert_check_error,
    create_invalid_request_error,
    create_too_large_error,
)
from promptweir.serve.executors import MEDIUM_REQUEST_BYTES
from promptweir.serve.guard_manager import current_policy_name
from promptweir.serve.observability import DecisionRecorder

log = logging.getLogger("promptweir")

_MAX_CONCURRENT_FULL_BODIES = 16


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings, decision_recorder: DecisionRecorder) -> None:
        self._app, self._settings, self._decision_recorder = app, settings.serve, decision_recorder
        self._access_control = AccessControl(settings)
        self._incoming_body_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http" or Headers(scope=scope).get("upgrade", "").lower() == "websocket":
            return await self._reject_websocket(scope, receive, send)
        is_response_started = False

        async def send_message_and_track_start(message: Message) -> None:
            nonlocal is_response_started
            is_response_started = True
            await send(message)

        try:
            current_policy_name.set(self._access_control.authorize_request(scope))
            await self._call_app(scope, await self._read_body(scope, receive), receive, send_message_and_track_start)
        except ClientDisconnect:
            pass
        except Exception as error:
            http_error = _convert_exception(error)
            self._decision_recorder.record_http_error(http_error.code)
            if not is_response_started:  # otherwise the server closes the connection, which signals the error
                await http_error.build_response(scope["path"])(scope, receive, send)

    async def _reject_websocket(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Codex falls back to HTTP at once after a 426, and retries after any other status."""
        error = HttpError(426, "websocket_unsupported", "WebSocket messages cannot be checked. Use HTTP requests.")
        self._decision_recorder.record_http_error(error.code)
        if scope["type"] == "http" or "websocket.http.response" in scope.get("extensions", ()):
            await error.build_response(scope["path"])(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes:
        body = bytearray()
        self._validate_body_size(int(Headers(scope=scope).get("content-length", 0)))
        try:
            async with asyncio.timeout(self._settings.body_timeout_s):
                async for chunk in Request(scope, receive).stream():
                    self._validate_body_size(len(body) + len(chunk))
                    body += chunk
                    self._incoming_body_bytes += len(chunk)
        except TimeoutError:
            headers = {"connection": "close"}
            raise HttpError(408, "timeout", "The body did not arrive in time.", headers=headers) from None
        finally:
            self._incoming_body_bytes -= len(body)
        return await self._decode_body(scope, bytes(body))

    async def _decode_body(self, scope: Scope, body: bytes) -> bytes:
        content_encoding = ",".join(Headers(scope=scope).getlist("content-encoding")).lower()
        if body and content_encoding not in ("", "identity"):
            body = await asyncio.to_thread(decompress_body, body, content_encoding, self._settings.max_body_bytes)
            self._validate_body_size(len(body))
        return body

    def _validate_body_size(self, body_bytes: int) -> None:
        if body_bytes > (limit := self._settings.max_body_bytes):
            raise create_too_large_error(f"The body is over {limit:,} bytes. Send less, or raise serve.max_body_bytes.")
        if body_bytes > MEDIUM_REQUEST_BYTES and self._incoming_body_bytes > _MAX_CONCURRENT_FULL_BODIES * limit:
            raise OverloadedError("Too many large requests are arriving. Try again shortly.")

    async def _call_app(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """On an API path, a client disconnect cancels the check and the upstream request."""
        pending_messages: list[Message] = [{"type": "http.request", "body": body}]
        is_cancelable, is_response_complete = scope["path"].startswith(API_PATH_PREFIXES), False

        async def replay_body() -> Message:
            return (
                pending_messages.pop() if pending_messages else await (asyncio.Future() if is_cancelable else receive())
            )

        if not is_cancelable:
            return await self._app(scope, replay_body, send)

        async def send_message_and_track_completion(message: Message) -> None:
            nonlocal is_response_complete
            is_response_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        async def cancel_on_disconnect() -> None:
            await receive()
            if not is_response_complete:
                deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                disconnect_task = asyncio.create_task(cancel_on_disconnect())
                try:
                    await self._app(scope, replay_body, send_message_and_track_completion)
                finally:
                    disconnect_task.cancel()
        except TimeoutError:
            if not deadline.expired():
                raise


def _convert_exception(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, RequestFormatError):
        return create_invalid_request_error(str(error))
    if isinstance(error, CheckError):
        return convert_check_error(error)
    # The exception's own message might quote a prompt.
    log.error("A request failed with %s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return HttpError(500, "internal_error", f"The service failed with {type(error).__name__}.")
