"""The Streamable HTTP headers that mirror a message's body. A client on stdio cannot send them itself."""

from collections.abc import Mapping

from mcp.shared import inbound
from mcp.types import PROTOCOL_VERSION_META_KEY, JSONRPCMessage, JSONRPCNotification, JSONRPCRequest

from promptweir.formats.json_values import Json


def build_message_headers(
    message: JSONRPCMessage, handshake_version: str | None, listed_tools: Mapping[str, Json]
) -> dict[str, str]:
    """`handshake_version` is the protocol version in the result of `initialize`, if the connection had one."""
    if not isinstance(message, JSONRPCRequest | JSONRPCNotification) or message.method == "initialize":
        return {}
    params = message.params or {}
    metadata = params.get("_meta")
    if not (isinstance(metadata, dict) and isinstance(version := metadata.get(PROTOCOL_VERSION_META_KEY), str)):
        return {inbound.MCP_PROTOCOL_VERSION_HEADER: handshake_version} if handshake_version else {}
    values = {inbound.MCP_PROTOCOL_VERSION_HEADER: version, inbound.MCP_METHOD_HEADER: message.method}
    if isinstance(name := params.get(inbound.NAME_BEARING_METHODS.get(message.method, "")), str):
        values[inbound.MCP_NAME_HEADER] = name
    headers = {header: inbound.encode_header_value(value) for header, value in values.items()}
    if message.method == "tools/call":
        schema = listed_tools.get(str(name), {}).get("inputSchema")
        if inbound.find_invalid_x_mcp_header(schema) is None:
            headers |= inbound.mcp_param_headers(inbound.x_mcp_header_map(schema), params.get("arguments") or {})
    return headers
