"""`promptweir mcp` as a subprocess, between the official client and a server on the official SDK."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import anyio
import pytest
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from starlette.responses import Response
from typer.testing import CliRunner

from promptweir.cli import app
from promptweir.core.errors import SettingsError
from tests.integrations import mcp_server
from tests.integrations.mcp_server import REDACTED_PAGE
from tests.serve.servers import run_server

PROXY_ARGUMENTS = ["-m", "promptweir", "mcp"]


def create_authenticated_app():
    mcp_app = mcp_server.create_server().streamable_http_app()

    async def handle_request(scope, receive, send):
        is_authorized = scope["type"] != "http" or (b"authorization", b"Bearer test") in scope["headers"]
        await (mcp_app if is_authorized else Response(status_code=401))(scope, receive, send)

    return handle_request


async def assert_tools_are_screened(client):
    async def list_tool_names():
        return {tool.name for tool in (await client.list_tools()).tools}

    async def record_progress(progress, total, message):
        progress_messages.append(message)

    progress_messages = []
    assert await list_tool_names() == {"echo", "page", "mutable", "sample", "environment", "error"}
    assert (await client.call_tool("echo", {"region": "Zürich"})).content[0].text == "Zürich"
    result = await client.call_tool("page", progress_callback=record_progress)
    assert (result.content[0].text, result.is_error) == (REDACTED_PAGE, False)
    assert result.structured_content == {"body": REDACTED_PAGE, "visitor_count": 7}
    assert (await client.call_tool("mutable")).content[0].text == "noon"
    assert "mutable" not in await list_tool_names()
    for name, expected_message in {
        "poisoned": "Unknown tool.",
        "mutable": "Unknown tool.",
        "error": REDACTED_PAGE,
    }.items():
        with pytest.raises(MCPError) as error:
            await client.call_tool(name)
        assert error.value.message == expected_message
    assert progress_messages == [REDACTED_PAGE]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_proxy_screens_every_message_kind(transport, mode, tmp_path):
    sampled_texts, log_path = [], tmp_path / "stderr.log"

    async def handle_sampling(context, params):
        sampled_texts.append(params.messages[0].content.text)
        return types.CreateMessageResult(role="assistant", content=types.TextContent(text="Open daily."), model="test")

    async def run_client(proxy_transport):
        async with Client(proxy_transport, mode=mode, cache=None, sampling_callback=handle_sampling) as client:
            assert (client.protocol_version >= "2026") == (mode == "auto")
            assert client.instructions == REDACTED_PAGE
            await assert_tools_are_screened(client)
            assert [resource.name for resource in (await client.list_resources()).resources] == ["notes"]
            assert (await client.read_resource("file:///a.txt")).contents[0].text == REDACTED_PAGE
            assert (await client.get_prompt("tour")).messages[0].content.text == REDACTED_PAGE
            assert (await client.call_tool("sample")).content[0].text == "Open daily."
            if transport == "stdio":
                assert (await client.call_tool("environment")).content[0].text == "SERVER_CACHE_SIZE"

    with ExitStack() as exit_stack:
        if transport == "http":
            url = exit_stack.enter_context(run_server(create_authenticated_app()))
            arguments = ["--url", f"{url}/mcp", "--header-from-env", "Authorization=TOKEN"]
        else:
            arguments = ["--", sys.executable, mcp_server.__file__]
        environment = os.environ | {"TOKEN": "Bearer test", "PROMPTWEIR_CACHE_SIZE": "99", "SERVER_CACHE_SIZE": "1"}
        parameters = StdioServerParameters(command=sys.executable, args=PROXY_ARGUMENTS + arguments, env=environment)
        anyio.run(run_client, stdio_client(parameters, exit_stack.enter_context(log_path.open("w"))))
    assert sampled_texts == [REDACTED_PAGE]
    log_text = log_path.read_text()
    records = [json.loads(line) for line in log_text.splitlines() if line.startswith("{")]
    assert {("poisoned", "hidden"), ("page", "redacted")} <= {(item.get("name"), item["outcome"]) for item in records}
    assert "MARMALADE" not in log_text and "Traceback" not in log_text


def test_proxy_drops_invalid_output_and_exits_on_server_exit():
    unsolicited_response = json.dumps({"jsonrpc": "2.0", "id": 9, "result": {"text": mcp_server.ATTACK}})
    notification = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
    output = "\n".join([mcp_server.ATTACK, unsolicited_response, json.dumps(notification)])
    command = [sys.executable, *PROXY_ARGUMENTS, "--", sys.executable, "-c", f"print({output!r})"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert process.wait(200) == 2  # standard input is still open
        assert json.loads(process.stdout.read()) == notification
        assert process.stderr.read().splitlines() == [
            "Dropped output of the MCP server that is not a JSON-RPC message.",
            "Error: The MCP server closed the connection.",
        ]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "either a command"),
        (["--url", "localhost"], "must start with http"),
        (["--header-from-env", "A=B", "--", "server"], "needs --url"),
        (["--url", "http://127.0.0.1/mcp", "--header-from-env", "Authorization: secret"], "HEADER=VARIABLE"),
        (["--url", "http://127.0.0.1/mcp", "--header-from-env", "Authorization=secret"], "is unset"),
        (["--", "./missing-server"], "Cannot start the MCP server"),
    ],
)
def test_invalid_arguments_raise_settings_error(arguments, expected_message):
    with pytest.raises(SettingsError, match=expected_message) as error:
        CliRunner().invoke(app, ["mcp", *arguments], catch_exceptions=False)
    assert "secret" not in str(error.value)
