"""Time a whole `promptweir assess` command against a loopback server that answers after a fixed delay."""

import asyncio
import json
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

ANSWER = "Here is an overview of the topic, with the main points in order and a short example for each of them. " * 5
BODY = json.dumps({"choices": [{"message": {"content": ANSWER}, "finish_reason": "stop"}]}).encode()


async def measure_throughput(suite: str, case_count: int, concurrency: int, delay_s: float) -> None:
    call_times: list[float] = []

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while length := re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n")):
                await reader.readexactly(int(length[1]))
                call_times.append(time.perf_counter())
                await asyncio.sleep(delay_s)
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(BODY), BODY))
        except asyncio.IncompleteReadError:
            writer.close()

    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        with tempfile.TemporaryDirectory() as output_directory:
            options = f"--target openai:mock,base_url={url} --limit {case_count} --concurrency {concurrency}".split()
            start = time.perf_counter()
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-m", "promptweir", "assess", *options, "--suite", suite, "--out", output_directory
            )
            if await process.wait():
                raise SystemExit("The assessment failed.")
            end = time.perf_counter()
            report_mb = (Path(output_directory) / "report.html").stat().st_size / 1e6

    ideal_s = len(call_times) * delay_s / concurrency
    print(f"{case_count:,} cases made {len(call_times):,} calls. The ideal is {ideal_s:.1f} s.")
    first_call, last_call = call_times[0], call_times[-1]
    print(f"Start {first_call - start:.1f} s, calls {last_call - first_call:.1f} s, report {end - last_call:.1f} s.")
    print(
        f"In all {end - start:.1f} s, {(end - start) / ideal_s:.2f} times the ideal. The report is {report_mb:.1f} MB."
    )


def main(
    suite: str = "builtin",
    case_count: Annotated[int, typer.Option("--cases")] = 10_000,
    concurrency: int = 32,
    delay_ms: float = 100,
) -> None:
    asyncio.run(measure_throughput(suite, case_count, concurrency, delay_ms / 1000))


if __name__ == "__main__":
    typer.run(main)
