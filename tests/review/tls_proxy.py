"""A reverse proxy on loopback that terminates TLS and strips a path prefix."""

import subprocess
from contextlib import contextmanager

import httpx2
from starlette.requests import Request
from starlette.responses import Response

from tests.serve.servers import run_server


@contextmanager
def run_tls_proxy(service_url, path_prefix, certificate_directory):
    """Yield the public URL of the service. The client's Host header is forwarded."""
    key_path, certificate_path = certificate_directory / "key.pem", certificate_directory / "certificate.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=localhost"
    subprocess.run(["openssl", *options.split(), "-keyout", key_path, "-out", certificate_path], check=True)
    client = httpx2.AsyncClient(base_url=service_url, timeout=300, limits=httpx2.Limits(max_keepalive_connections=0))

    async def forward_request(scope, receive, send):
        request = Request(scope, receive)
        url = f"{request.url.path.removeprefix(path_prefix)}?{request.url.query}"
        client.cookies.clear()
        response = await client.request(request.method, url, headers=request.headers.raw, content=await request.body())
        await Response(response.content, response.status_code, response.headers)(scope, receive, send)

    with run_server(forward_request, "off", ssl_keyfile=key_path, ssl_certfile=certificate_path) as url:
        yield url.replace("http:", "https:") + path_prefix
