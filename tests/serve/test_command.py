"""`promptweir serve`, as a process."""

import asyncio
import json
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.serve.clients import send_chat_request
from tests.serve.servers import (
    ANSWER,
    ATTACK,
    QUESTION,
    build_serve_command,
    find_free_port,
    run_server_process,
    wait_until,
)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_serve_command_logs_counts_and_shuts_down_gracefully(provider, tmp_path, workers):
    port, request_received, shutdown_started = find_free_port(), threading.Event(), threading.Event()
    url, config = f"http://127.0.0.1:{port}", tmp_path / "promptweir.toml"
    config.write_text('[serve]\nrefusal = "No."\n')
    options = "--port", port, "--workers", workers, "--on-block", "refusal", "--config", config

    async def send_response_after_shutdown(request):
        request_received.set()
        await asyncio.to_thread(shutdown_started.wait, 300)
        return await provider.build_default_response(request)

    def is_port_closed():
        with socket.socket() as client_socket:
            return client_socket.connect_ex(("127.0.0.1", port))

    command = build_serve_command("--upstream", f"{provider.url}/v1", *options)
    with run_server_process(
        command, f"{url}/readyz", stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        assert send_chat_request(url, ATTACK, stream=False).text == "No."
        for _ in range(12):  # each on a new connection, which any worker may take
            assert httpx2.post(f"{url}/v1/check?{ATTACK}", json={"text": ATTACK}, timeout=200).json()["blocked"]
        assert (
            'promptweir_blocks_total{category="privilege_escalation",policy="default"} 13.0'
            in httpx2.get(f"{url}/metrics", timeout=200).text
        )
        provider.response_handler = send_response_after_shutdown
        with ThreadPoolExecutor(1) as executor:
            reply_future = executor.submit(send_chat_request, url, QUESTION, stream=True)
            try:
                assert request_received.wait(200)
                server.terminate()
                wait_until(lambda: workers > 1 or is_port_closed())  # a supervisor keeps the socket to the end
            finally:
                shutdown_started.set()
        assert reply_future.result().text == ANSWER
        stdout_text, stderr_text = server.communicate(timeout=200)
    assert [json.loads(line)["action"] for line in stdout_text.splitlines()] == ["block"] * 13 + ["allow"]
    assert "MARMALADE" not in stdout_text + stderr_text and "Traceback" not in stderr_text and server.returncode == 0


def test_port_in_use_exits_with_error_message(provider):
    result = subprocess.run(
        build_serve_command("--port", provider.url.rpartition(":")[2]), capture_output=True, text=True
    )
    assert result.returncode == 2 and result.stderr.startswith("Error: Cannot listen on 127.0.0.1")
