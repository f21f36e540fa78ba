"""`promptweir mcp`"""

import logging
import os
import re
from typing import Annotated

import typer

from promptweir.cli import options
from promptweir.core.errors import SettingsError, require_extra
from promptweir.core.verdict import DEFAULT_POLICY_NAME

app = typer.Typer()


@app.command("mcp", context_settings={"allow_interspersed_args": False})
def run_mcp_command(
    context: typer.Context,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Start this stdio server.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="Connect to this Streamable HTTP server.")] = None,
    header_from_env: Annotated[
        list[str] | None,
        typer.Option(metavar="HEADER=VARIABLE", help="Send an environment variable to --url as a header. Repeatable."),
    ] = None,
    policy: options.PolicyName = DEFAULT_POLICY_NAME,
    model: options.Model = None,
    config: options.Config = None,
) -> None:
    """Wrap an MCP server: redact its results and hide its poisoned tools.

    The MCP client runs this command as a stdio server. Blocks are written to standard error as JSON Lines.
    """
    if bool(command) == bool(url):
        raise SettingsError("Give either a command, as in `promptweir mcp -- python server.py`, or --url.")
    if url and not re.match(r"https?://[^/\s]", url, re.IGNORECASE):
        raise SettingsError("--url must start with http:// or https:// and a host.")
    if header_from_env and not url:
        raise SettingsError("--header-from-env needs --url. A command inherits the environment.")
    headers = dict(map(_read_header, header_from_env or ()))
    require_extra("mcp", "mcp", "mcp_types")
    import anyio

    from promptweir.enforcement.json_redaction import JsonRedactor
    from promptweir.integrations.mcp.relay import relay_stdio
    from promptweir.integrations.mcp.screening import McpScreener
    from promptweir.integrations.mcp.transports import open_http_transport, open_stdio_transport

    logging.getLogger("mcp").setLevel(logging.CRITICAL)  # the SDK's parse errors quote the server's text
    guard = options.load_guard(config, model, None, feed_review=context, source="mcp")
    transport = open_http_transport(url, headers) if url else open_stdio_transport(command or ())
    anyio.run(relay_stdio, transport, McpScreener(JsonRedactor(guard.copy_with_policy(policy))))


def _read_header(option_value: str) -> tuple[str, str]:
    """Error messages omit the variable, in case the user passed the secret itself."""
    header_name, separator, variable_name = option_value.partition("=")
    if not (separator and re.fullmatch(r"[\w-]+", header_name, re.ASCII)):
        raise SettingsError("--header-from-env takes HEADER=VARIABLE, such as Authorization=MCP_AUTHORIZATION.")
    value = os.environ.get(variable_name, "").strip()
    if not (value and value.isascii() and value.isprintable()):
        raise SettingsError(f"The environment variable for the header {header_name} is unset or not printable ASCII.")
    return header_name, value
