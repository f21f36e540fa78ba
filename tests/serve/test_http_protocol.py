import asyncio
import socket

import httpx2
import pytest
from starlette.responses import PlainTextResponse

from promptweir.serve.http_protocol import HeaderTimeoutProtocol
from tests.serve.servers import run_server

REQUEST = b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n"


class ShortTimeoutProtocol(HeaderTimeoutProtocol):
    header_timeout_s = 0.5


async def send_delayed_response(scope, receive, send):
    await asyncio.sleep(float(scope["query_string"] or 0))
    await PlainTextResponse("done")(scope, receive, send)


@pytest.fixture(scope="module")
def server_url():
    with run_server(send_delayed_response, lifespan="off", http=ShortTimeoutProtocol, timeout_keep_alive=600) as url:
        yield httpx2.URL(url)


@pytest.mark.parametrize(("is_reused", "data"), [(False, b""), (False, REQUEST[:-2]), (True, b"GET"), (True, b"\r\n")])
def test_connection_without_complete_headers_is_closed(server_url, is_reused, data):
    with socket.create_connection((server_url.host, server_url.port), timeout=60) as connection:
        if is_reused:
            connection.sendall(REQUEST)
            while not (chunk := connection.recv(1024)).endswith(b"done"):
                assert chunk
        connection.sendall(data)
        assert connection.recv(1024) == b""


def test_header_timeout_does_not_limit_response_time(server_url):
    assert httpx2.get(f"{server_url}?0.7", timeout=60).text == "done"
