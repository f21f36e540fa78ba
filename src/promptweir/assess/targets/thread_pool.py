"""A pool of daemon threads for calls that may hang. ThreadPoolExecutor would join them at interpreter exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any


class DaemonThreadPool:
    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        for _ in range(thread_count):
            threading.Thread(target=self._run_worker, daemon=True).start()

    def submit_job(self, job: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((future, job))
        return future

    def close(self) -> None:
        for _ in range(self._thread_count):
            self._jobs.put(None)

    def _run_worker(self) -> None:
        for future, job in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)
