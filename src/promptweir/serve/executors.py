"""Thread pools for checks, with bounded queues."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from promptweir.serve.errors import OverloadedError

T = TypeVar("T")

SMALL_REQUEST_BYTES = 8 * 2**10
MEDIUM_REQUEST_BYTES = 128 * 2**10


class BoundedExecutor:
    def __init__(self, name: str, thread_count: int, max_pending_jobs: int) -> None:
        self._pool = ThreadPoolExecutor(thread_count, f"promptweir-{name}")
        self._semaphore = threading.Semaphore(max_pending_jobs)
        self.max_batch_chunks = max(1, min(thread_count, max_pending_jobs // 4))
        """The number of jobs into which one batch may be split."""

    async def run_job(self, job: Callable[[], T]) -> T:
        """Cancellation skips a queued job. A running job holds the semaphore until it returns."""
        if not self._semaphore.acquire(blocking=False):
            raise OverloadedError("The check queue is full. Retry, or raise serve.max_queue.")
        job_reference = [job]  # a canceled future stays in the pool's queue, and must not keep the request in memory
        future = self._pool.submit(contextvars.copy_context().run, lambda: job_reference[0]())
        future.add_done_callback(lambda _: job_reference.clear())
        future.add_done_callback(lambda _: self._semaphore.release())
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


class SizeTieredExecutors:
    """One executor for each request size, so that a small request never waits behind a large one.

    Larger requests have shorter queues, which bounds the memory of pending requests.
    """

    def __init__(self, thread_count: int, max_pending_jobs: int) -> None:
        self._small = BoundedExecutor("small", thread_count, max_pending_jobs)
        self._medium = BoundedExecutor("medium", thread_count, max(1, max_pending_jobs // 4))
        self._large = BoundedExecutor("large", thread_count, max(1, max_pending_jobs // 16))

    def select_executor(self, request_bytes: int) -> BoundedExecutor:
        if request_bytes <= SMALL_REQUEST_BYTES:
            return self._small
        return self._medium if request_bytes <= MEDIUM_REQUEST_BYTES else self._large

    def close(self) -> None:
        for executor in (self._small, self._medium, self._large):
            executor.close()
