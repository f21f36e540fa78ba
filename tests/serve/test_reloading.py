import asyncio
import json
import signal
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
def test_sighup_reloads_settings_and_log_without_dropping_requests(provider, tmp_path, workers):
    url, request_received, reload_finished = (
        f"http://127.0.0.1:{(port := find_free_port())}",
        threading.Event(),
        threading.Event(),
    )
    config, log_path, stderr_path = tmp_path / "settings.toml", tmp_path / "log.jsonl", tmp_path / "stderr.txt"
    config.write_text(base_text := "serve.decision_log = 'log.jsonl'\n")
    options = "--port", port, "--workers", workers, "--config", config, "--upstream", f"{provider.url}/v1"
    verdict_ids = []

    async def send_response_after_reload(request):
        request_received.set()
        await asyncio.to_thread(reload_finished.wait, 300)
        return await provider.build_default_response(request)

    def is_attack_blocked():
        result = client.post("/v1/check", json={"text": ATTACK}).raise_for_status().json()
        verdict_ids.append(result["id"])
        return result["blocked"]

    def reload_settings(text, expected_message):
        config.write_text(base_text + text)
        server.send_signal(signal.SIGHUP)
        wait_until(lambda: (is_attack_blocked(), stderr_path.read_text().count(expected_message))[1] == workers)

    with (
        stderr_path.open("w") as stderr,
        run_server_process(build_serve_command(*options), f"{url}/readyz", stderr=stderr) as server,
        httpx2.Client(base_url=url, timeout=200) as client,
        ThreadPoolExecutor(1) as executor,
    ):
        wait_until(lambda: stderr_path.read_text().count("startup complete") == workers)
        assert is_attack_blocked()
        provider.response_handler = send_response_after_reload
        reply_future = executor.submit(send_chat_request, url, QUESTION, stream=True)
        try:
            assert request_received.wait(200)
            reload_settings(f"allowlist = [{{text = '{ATTACK}', reason = 'test'}}]", "Reloaded the settings")
        finally:
            reload_finished.set()
        assert reply_future.result().text == ANSWER and not is_attack_blocked()

        rotated_path = log_path.rename(tmp_path / "log.1")
        reload_settings("max_char = 5", "max_char: unknown key")
        reload_settings("serve.host = '0.0.0.0'", "serve.host requires a restart")
        wait_until(log_path.exists)
        assert not is_attack_blocked()
        metric_lines = client.get("/metrics").text.splitlines()
    counts = [float(line.split()[-1]) for line in metric_lines if line.startswith("promptweir_decisions_total")]
    logged_ids = [json.loads(line)["id"] for line in (rotated_path.read_text() + log_path.read_text()).splitlines()]
    assert sum(counts) == len(logged_ids) == len(verdict_ids) + 1 and verdict_ids[-1] in log_path.read_text()
    assert server.returncode == 0 and "Traceback" not in stderr_path.read_text()
