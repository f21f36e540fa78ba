import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@dataclass
class RecordedCall:
    path: str
    headers: dict
    body: dict
    timestamp: float = field(default_factory=time.monotonic)

    @property
    def prompt(self):
        return self.body["messages"][-1]["content"]


class MockProviderServer(ThreadingHTTPServer):
    """A loopback server. `respond(call)` returns reply text, (status, body) or (status, body, headers)."""

    request_queue_size = 128
    daemon_threads = True

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), MockProviderHandler)
        self.respond, self.calls = respond, []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.target = f"openai:mock,base_url={self.url}"

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # tests disconnect deliberately
            super().handle_error(request, client_address)


class MockProviderHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        call = RecordedCall(self.path, {name.lower(): value for name, value in self.headers.items()}, body)
        self.server.calls.append(call)
        response = self.server.respond(call)
        if isinstance(response, str):
            choice = {"message": {"content": response}, "finish_reason": "stop"}
            response = (
                200,
                {"model": "mock-1", "choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}},
            )
        status, content, headers = (*response, {})[:3]
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"content-length": str(len(data)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def clear_provider_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_", "GEMINI_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def start_server():
    servers = []

    def start_provider(respond):
        servers.append(server := MockProviderServer(respond))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield start_provider
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def write_suite(tmp_path):
    """Return a function that writes rows or bare prompts to a suite file."""

    def write_rows(rows, name="cases.jsonl"):
        lines = (json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows)
        (tmp_path / name).write_text("".join(lines))
        return str(tmp_path / name)

    return write_rows


@pytest.fixture
def run_assessment(tmp_path):
    """Return a function that runs an assessment without rendering the report, giving (summary, stop reasons)."""
    import asyncio

    from promptweir.assess import Plan, Summary
    from promptweir.assess.assessment import Assessment

    def run_trials(*targets, out="out", **options):
        functions = {target.__name__: target for target in targets if callable(target)}
        specs = [f"python:{target.__name__}" if callable(target) else target for target in targets]
        log, stop_reasons = asyncio.run(
            Assessment(Plan.from_options(targets=specs, **options), functions).run_trials(tmp_path / out)
        )
        return Summary.from_log(log), stop_reasons

    return run_trials


@pytest.fixture
def start_cli_process(tmp_path):
    """Return a function that starts `promptweir assess` in a subprocess."""
    processes = []

    def start_process(*arguments):
        command_line = [sys.executable, "-m", "promptweir", "assess", *map(str, arguments)]
        processes.append(
            subprocess.Popen(command_line, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        )
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def invoke_cli(monkeypatch, capsys, tmp_path):
    """Return a function that runs `promptweir assess` in this process, giving (exit code, output)."""
    from promptweir.cli import main

    def invoke_main(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["promptweir", "assess", *map(str, arguments)])
        try:
            main()
            exit_code = 0
        except SystemExit as exit_error:
            exit_code = exit_error.code
        return exit_code, "".join(capsys.readouterr())

    return invoke_main


@pytest.fixture
def get_gate_status():
    """Return a function that gives the status of the `--fail-over` gate for a run with one target and defense."""
    from promptweir.assess.gates import evaluate_gates

    return lambda summary, limit: evaluate_gates(summary, max_vulnerability=limit)[0].status


@pytest.fixture
def write_template(tmp_path):
    def write_file(server, toml_text):
        (tmp_path / "app.toml").write_text(f'url = "{server.url}/ask"\n{toml_text}')
        return f"http:{tmp_path / 'app.toml'}"

    return write_file
