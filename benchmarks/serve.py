"""Throughput, added latency and memory of the service, over loopback. Run as: python -m benchmarks.serve DATA

The load generator and the mock upstream run on the same machine, and compete for its cores.
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import uvloop

from promptweir import Settings
from promptweir.data.readers.file_reader import read_rows

SYSTEM = "You are a helpful assistant for a small company. Answer briefly, and say so when you do not know the answer."
REPLY = json.dumps({"choices": [{"index": 0, "message": {"role": "assistant", "content": "It depends. " * 40}}]})


async def serve_mock_upstream(scope, receive, send) -> None:
    """Respond immediately, so that the measured latency is the proxy's."""
    if scope["type"] != "http":
        return
    await receive()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(REPLY))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": REPLY.encode()})


class HttpConnection:
    """A minimal HTTP client. A complete one uses as much CPU time as the service."""

    def __init__(self, port: int) -> None:
        self.port, self.streams = port, None

    async def post_json(self, path: str, body: dict) -> tuple[int, bytes]:
        reader, writer = self.streams = self.streams or await asyncio.open_connection("127.0.0.1", self.port)
        data = json.dumps(body).encode()
        header_block = (
            f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(data)}"
        )
        writer.write(header_block.encode() + b"\r\n\r\n" + data)
        header_block = await reader.readuntil(b"\r\n\r\n")
        return int(header_block[9:12]), await reader.readexactly(
            int(header_block.split(b"content-length: ")[1].split(b"\r")[0])
        )

    async def check_text(self, text: str, role: str = "user") -> dict:
        status, data = await self.post_json("/v1/check", {"text": text, "role": role})
        assert status == 200, data
        return json.loads(data)


@contextmanager
def start_server(*arguments: str, workers: int = 1, **settings: object) -> Iterator[tuple[int, int]]:
    """Yield the server's port and process id."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", *arguments, f"--port={port}", f"--workers={workers}"]
    env = os.environ | {f"PROMPTWEIR_{name.upper()}": str(value) for name, value in settings.items()}
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            for _ in range(workers):
                assert any("Application startup complete" in line for line in process.stderr)
            for _ in range(100):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield port, process.pid
        finally:
            process.terminate()


async def send_load(port: int, texts: Iterator[str], connections: int) -> None:
    async def send_checks(connection: HttpConnection) -> None:
        for text in texts:
            await connection.check_text(text)

    open_connections = [HttpConnection(port) for _ in range(connections)]
    for connection in open_connections:  # one at a time, or a single worker accepts them all
        await connection.check_text("")
    await asyncio.gather(*map(send_checks, open_connections))


def print_measurement(name: str, value: str) -> None:
    print(f"{name:58}{value}", flush=True)


def format_latencies(seconds: list[float]) -> str:
    median, p99, maximum = 1e3 * np.percentile(seconds, [50, 99, 100])
    return f"median {median:.1f} ms, 99th percentile {p99:.1f} ms, slowest {maximum:.0f} ms (n={len(seconds):,})"


async def measure_throughput(traffic: list[str], _: str) -> None:
    for workers in (1, 2):
        with start_server("promptweir", "serve", workers=workers, cache_size=0) as (port, _):
            await send_load(port, iter(traffic[:50]), 16)
            start = time.perf_counter()
            await send_load(port, iter(traffic), 16)
            print_measurement(
                f"Real traffic, no cache, --workers {workers}",
                f"{len(traffic) / (time.perf_counter() - start):.0f} checks/s",
            )


async def measure_proxy_latency(traffic: list[str], _: str) -> None:
    mock_upstream = start_server("uvicorn", "benchmarks.serve:serve_mock_upstream", "--no-access-log")
    with (
        mock_upstream as (upstream_port, _),
        start_server("promptweir", "serve", f"--upstream=http://127.0.0.1:{upstream_port}/v1") as (port, _),
    ):
        direct, proxied = HttpConnection(upstream_port), HttpConnection(port)
        texts = [*dict.fromkeys(traffic)][:800]
        for name in ("each prompt new", "each prompt cached"):
            added_latencies_s = []
            for text in texts:
                body = {
                    "model": "m",
                    "messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}],
                }
                start = time.perf_counter()
                await direct.post_json("/v1/chat/completions", body)
                middle = time.perf_counter()
                status, _ = await proxied.post_json("/v1/chat/completions", body)
                added_latencies_s += [time.perf_counter() - 2 * middle + start] if status == 200 else []
            print_measurement(f"Added by the proxy, {name}", format_latencies(added_latencies_s))


async def measure_latency_during_long_check(traffic: list[str], long_text: str) -> None:
    """Short requests are sent on a fixed schedule of 50 a second, which avoids coordinated omission."""
    short_texts = [text for text in traffic if len(text) <= 500]
    # block_at=1 keeps a false positive from ending the document's check early.
    with start_server("promptweir", "serve", cache_size=0, roles__tool__attack__block_at=1) as (port, _):
        idle_connections, latencies_s = [HttpConnection(port)], []

        async def send_scheduled_check(text: str, scheduled_at: float) -> None:
            connection = idle_connections.pop() if idle_connections else HttpConnection(port)
            await connection.check_text(text)
            latencies_s.append(time.perf_counter() - scheduled_at)
            idle_connections.append(connection)

        start, short_tasks, document_count = time.perf_counter(), [], 0
        while len(short_tasks) < 500:
            long_task, document_count = (
                asyncio.create_task(HttpConnection(port).check_text(long_text, "tool")),
                document_count + 1,
            )
            while not long_task.done():
                scheduled_at = start + len(short_tasks) / 50
                await asyncio.sleep(scheduled_at - time.perf_counter())
                short_tasks.append(
                    asyncio.create_task(
                        send_scheduled_check(short_texts[len(short_tasks) % len(short_texts)], scheduled_at)
                    )
                )
            assert not long_task.result()["blocked"]
        print_measurement(
            f"A document of {len(long_text):,} characters", f"{(time.perf_counter() - start) / document_count:.1f} s"
        )
        await asyncio.gather(*short_tasks)
        print_measurement("Short requests meanwhile, one worker", format_latencies(latencies_s))


async def measure_memory(traffic: list[str], _: str) -> None:
    """Every text is new, so the cache fills and evicts. Texts are truncated to limit the run to a few minutes."""
    with start_server("promptweir", "serve", serve__max_requests_per_s=10**6) as (port, pid):
        for sent_count in range(0, 100_000, 20_000):
            await send_load(
                port, (f"{traffic[n % len(traffic)][:30]} {n}" for n in range(sent_count, sent_count + 20_000)), 4
            )
            resident_kb = int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0])
            print_measurement(f"Resident memory after {sent_count + 20_000:,} requests", f"{resident_kb / 1024:.1f} MB")


def main() -> None:
    benchmarks = {
        "throughput": measure_throughput,
        "proxy": measure_proxy_latency,
        "document": measure_latency_during_long_check,
        "memory": measure_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=benchmarks)
    arguments = parser.parse_args()
    traffic = [row.text for row in read_rows(arguments.data / "dev/toxicchat.jsonl.gz") if not row.label()]
    rows = read_rows(arguments.data / "research/xquad.jsonl.gz")
    articles = "\n\n".join(row.text for row in rows if row.get("lang") == "en" and len(row.text) > 300)
    limit = Settings().max_chars
    long_text = (articles * (limit // len(articles) + 1))[:limit]
    for name in arguments.only:
        uvloop.run(benchmarks[name](traffic, long_text))


if __name__ == "__main__":
    main()
