"""Connections to the MCP server that the proxy wraps."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

import httpx2
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from promptweir.core.errors import SettingsError
from promptweir.core.settings import ENVIRONMENT_PREFIX
from promptweir.formats.attachments import MAX_ATTACHMENT_BYTES

if TYPE_CHECKING:
    from mcp.client._transport import TransportStreams

_CONNECT_TIMEOUT_S = 30


@asynccontextmanager
async def open_stdio_transport(command: Sequence[str]) -> AsyncIterator["TransportStreams"]:
    """The server inherits the environment, except for promptweir's own settings, which can hold keys."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ENVIRONMENT_PREFIX)}
    parameters = StdioServerParameters(command=command[0], args=list(command[1:]), env=environment)
    async with AsyncExitStack() as exit_stack:
        try:
            streams = await exit_stack.enter_async_context(stdio_client(parameters))
        except OSError as error:
            raise SettingsError(f"Cannot start the MCP server {command[0]}: {error.strerror}.") from None
        yield streams


@asynccontextmanager
async def open_http_transport(url: str, headers: Mapping[str, str]) -> AsyncIterator["TransportStreams"]:
    """There is no read timeout, because the MCP client sets its own and cancels the request."""
    async with (
        httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(_CONNECT_TIMEOUT_S, read=None)) as http_client,
        streamable_http_client(
            url, http_client=http_client, max_sse_event_size=2 * MAX_ATTACHMENT_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams
