"""Decisions as JSON Lines, written by a background thread so that a slow disk or a full pipe blocks no request."""

import asyncio
import json
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from io import FileIO
from pathlib import Path

from promptweir.core.errors import SettingsError

log = logging.getLogger("promptweir")

_MAX_QUEUED_RECORDS = 10_000
_FLUSH_INTERVAL_S = 0.05
_ATOMIC_WRITE_BYTES = 4096  # a pipe does not interleave writes up to this size, so workers can share one


def _open_log(path: Path | None) -> FileIO:
    try:
        return FileIO(path or 1, "ab" if path else "wb", closefd=bool(path))
    except OSError as error:
        raise SettingsError(f"Cannot write the decision log {path}: {error.strerror}.") from None


class DecisionLog:
    def __init__(self, path: Path | None, on_drop: Callable[[int], object]) -> None:
        self._path, self._file = path, _open_log(path)
        self._is_reopen_requested = False
        self._queue: deque[bytes] = deque()
        self._on_drop = on_drop

    def write_record(self, record: Mapping[str, object]) -> None:
        if len(self._queue) < _MAX_QUEUED_RECORDS:
            self._queue.append(json.dumps(record).encode() + b"\n")
        else:
            self._on_drop(1)

    def request_reopen(self) -> None:
        """Make the writer open the path again, as it must after the file was rotated."""
        self._is_reopen_requested = True

    @asynccontextmanager
    async def run_writer(self) -> AsyncIterator[None]:
        stop_event = threading.Event()
        writer = threading.Thread(target=self._run_write_loop, args=[stop_event], name="promptweir-log", daemon=True)
        writer.start()
        try:
            yield
        finally:
            stop_event.set()
            await asyncio.to_thread(writer.join, 5)

    def _run_write_loop(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(_FLUSH_INTERVAL_S):
            if self._is_reopen_requested:
                self._reopen_file()
            self._flush_queue()
        with self._file:
            self._flush_queue()

    def _reopen_file(self) -> None:
        self._is_reopen_requested = False
        try:
            previous_file, self._file = self._file, _open_log(self._path)
            previous_file.close()
        except (SettingsError, OSError) as error:
            log.error("Reopening the decision log failed: %s", error)

    def _flush_queue(self) -> None:
        while self._queue:
            lines = self._queue.popleft()
            while self._queue and len(lines) + len(self._queue[0]) <= _ATOMIC_WRITE_BYTES:
                lines += self._queue.popleft()
            try:
                written_bytes = self._file.write(lines) or 0
            except OSError:
                written_bytes = 0
            if written_bytes < len(lines):
                self._on_drop(lines.count(b"\n", written_bytes))
