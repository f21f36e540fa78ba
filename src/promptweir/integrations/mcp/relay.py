"""Relays JSON-RPC messages between an MCP client on stdio and one server.

The relay joins the SDK's transports and not its sessions, so the client and the server negotiate the protocol version
and capabilities with each other, and a method that the SDK does not know is still relayed and checked.
"""

import logging
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio
from mcp.server.stdio import stdio_server
from mcp.shared.message import ClientMessageMetadata, SessionMessage
from mcp.types import (
    INVALID_PARAMS,
    ErrorData,
    JSONRPCError,
    JSONRPCMessage,
    JSONRPCNotification,
    JSONRPCRequest,
    JSONRPCResponse,
)

from promptweir.core.errors import PromptweirError
from promptweir.integrations.mcp.http_headers import build_message_headers
from promptweir.integrations.mcp.screening import McpScreener, get_tool_name
from promptweir.screen.segments import WITHHELD

if TYPE_CHECKING:
    from mcp.client._transport import Transport, TransportStreams

logger = logging.getLogger(__name__)


async def relay_stdio(server_transport: "Transport", screener: McpScreener) -> None:
    """Return when the client closes standard input. Raise `PromptweirError` if the server disconnects first."""
    standard_input = _InterruptibleInput()

    async def forward_until_server_closes(relay: _MessageRelay) -> None:
        await relay.forward_server_messages()
        standard_input.interrupt_reads()

    async with (
        server_transport as server_streams,
        stdio_server(standard_input) as client_streams,
        client_streams[1],  # stdio_server waits until its write stream is closed
        anyio.create_task_group() as task_group,
    ):
        relay = _MessageRelay(client_streams, server_streams, screener)
        task_group.start_soon(forward_until_server_closes, relay)
        await relay.forward_client_messages()
        task_group.cancel_scope.cancel()
    if standard_input.is_interrupted:
        raise PromptweirError("The MCP server closed the connection.")


class _InterruptibleInput(anyio.AsyncFile[str]):
    """Standard input. The SDK's default reader cannot be canceled, so the proxy would outlive its server."""

    def __init__(self) -> None:
        super().__init__(open(0, encoding="utf-8", errors="replace", closefd=False))  # noqa: SIM115
        self.is_interrupted = False
        self._cancel_scope = anyio.CancelScope()

    async def readline(self) -> str:
        if not self.is_interrupted:
            with anyio.CancelScope() as self._cancel_scope:
                return await anyio.to_thread.run_sync(self.wrapped.readline, abandon_on_cancel=True)
        return ""

    def interrupt_reads(self) -> None:
        """Make the current read and all later ones report the end of the file."""
        self.is_interrupted = True
        self._cancel_scope.cancel()


class _MessageRelay:
    def __init__(
        self, client_streams: "TransportStreams", server_streams: "TransportStreams", screener: McpScreener
    ) -> None:
        self._client_reader, self._client_writer = client_streams
        self._server_reader, self._server_writer = server_streams
        self._screener = screener
        self._pending_requests: dict[str, JSONRPCRequest] = {}  # by str(id), since some servers answer 1 with "1"
        self._handshake_version: str | None = None

    async def forward_client_messages(self) -> None:
        async for item in self._client_reader:
            if isinstance(item, Exception):  # the transport has already answered a malformed request
                continue
            message = item.message
            if isinstance(message, JSONRPCRequest):
                if message.method == "tools/call" and get_tool_name(message) in self._screener.hidden_tool_names:
                    await self._client_writer.send(SessionMessage(_build_error(message, "Unknown tool.")))
                    continue
                self._pending_requests[str(message.id)] = message
            elif isinstance(message, JSONRPCNotification) and message.method == "notifications/cancelled":
                self._pending_requests.pop(str((message.params or {}).get("requestId")), None)
            await self._send_to_server(message)

    async def forward_server_messages(self) -> None:
        """Messages are checked one at a time, which preserves their order."""
        async for item in self._server_reader:
            if isinstance(item, Exception):
                logger.warning("Dropped output of the MCP server that is not a JSON-RPC message.")
            elif message := await anyio.to_thread.run_sync(self._screen_server_message, item.message):
                await self._client_writer.send(SessionMessage(message))
            elif isinstance(item.message, JSONRPCRequest):
                await self._send_to_server(_build_error(item.message, WITHHELD))

    def _screen_server_message(self, message: JSONRPCMessage) -> JSONRPCMessage | None:
        if isinstance(message, JSONRPCRequest | JSONRPCNotification):
            if message.params is None:
                return message
            params = self._screener.screen_payload(message.method, message.params)
            return None if params is None else message.model_copy(update={"params": params})
        request = self._pending_requests.pop(str(message.id), None)
        if isinstance(message, JSONRPCError):
            error = self._screener.screen_error(message.error)
            return JSONRPCError(jsonrpc="2.0", id=request.id if request else message.id, error=error)
        if request is None:  # canceled or never sent; without its method, the role to check it under is unknown
            return None
        response = self._screener.screen_response(request, message.result)
        if request.method == "initialize" and isinstance(response, JSONRPCResponse):
            self._handshake_version = str(response.result.get("protocolVersion", ""))
        return response

    async def _send_to_server(self, message: JSONRPCMessage) -> None:
        headers = build_message_headers(message, self._handshake_version, self._screener.listed_tools)
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):  # forward_server_messages then returns
            await self._server_writer.send(SessionMessage(message, ClientMessageMetadata(headers=headers)))


def _build_error(request: JSONRPCRequest, error_message: str) -> JSONRPCError:
    return JSONRPCError(jsonrpc="2.0", id=request.id, error=ErrorData(code=INVALID_PARAMS, message=error_message))
