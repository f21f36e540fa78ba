"""A buffered writer from verdicts to the review queue, so that a check never blocks on the database."""

from __future__ import annotations

import atexit
import logging
import threading
import time
from collections import Counter
from dataclasses import replace
from typing import Self

from promptweir.core.errors import PromptweirError
from promptweir.core.verdict import Verdict, generate_verdict_id
from promptweir.screen.guard import Guard
from promptweir.store.database import StoreError
from promptweir.store.items import ReviewItem, sample_review_item
from promptweir.store.queue import ReviewQueue, get_bucket_start

logger = logging.getLogger("promptweir")

MAX_BUFFERED_ITEMS = 1_000
"""Items that arrive while the buffer is full are dropped and counted."""
MAX_BUFFERED_BLOCKS = 5_000
"""The buffer is full for a block only at this size, so that other items cannot displace blocks."""
_BATCH_SIZE = 250
_FLUSH_INTERVAL_S = 1.0
_EXPIRY_INTERVAL_S = 600.0


class VerdictRecorder:
    """An `on_verdict` callback. A call only appends to a buffer, which a background thread writes to the queue.

    Create one in each process, after any fork.
    """

    def __init__(self, queue: ReviewQueue, *, source: str = "library") -> None:
        self.queue, self.source = queue, source
        self.dropped = 0
        """The number of selected items that were lost because the buffer was full or a write failed."""
        self._items: list[ReviewItem] = []
        self._traffic_counts: Counter[tuple[int, str]] = Counter()
        self._buffer_lock, self._write_lock = threading.Lock(), threading.Lock()
        self._close_event = threading.Event()
        self._last_write_failed = False
        self._next_expiry_time = 0.0
        self._writer = threading.Thread(target=self._run_batch_write_loop, name="promptweir-recorder", daemon=True)
        self._writer.start()
        atexit.register(self.close)

    def __call__(self, verdict: Verdict) -> None:
        item = sample_review_item(verdict, self.queue.settings, self.source)
        with self._buffer_lock:
            self._traffic_counts[get_bucket_start(time.time()), "error" if verdict.error else verdict.action.value] += 1
            if item:
                self._buffer_item(item)

    def record_block(self, verdict: Verdict) -> None:
        """Store a further blocked text of the request `verdict.id`, such as a redacted one. It is not counted."""
        if item := sample_review_item(verdict, self.queue.settings, self.source):
            with self._buffer_lock:
                self._buffer_item(replace(item, id=generate_verdict_id(), times_seen=0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def load_allowlist(self, guard: Guard) -> None:
        """Make `guard` allow the texts that are labeled harmless now. A database failure is logged, not raised."""
        try:
            guard.replace_labeled_entries(self.queue.get_allowlist_entries())
        except StoreError as error:
            logger.warning("The harmless labels were not loaded into the allowlist. %s", error)

    def flush(self) -> None:
        """Write the buffer now. This blocks on the database, and logs a failure without raising it."""
        for _ in range(MAX_BUFFERED_BLOCKS // _BATCH_SIZE):
            if not self._write_batch() or not self._items:
                return

    def close(self, timeout_s: float = 10.0) -> None:
        """Flush the buffer and stop the writer thread. Items still buffered after `timeout_s` are dropped."""
        if self._close_event.is_set():
            return
        self._close_event.set()
        atexit.unregister(self.close)
        self._writer.join(timeout_s)
        with self._buffer_lock:
            self._count_dropped_items(self._items)
            self._items.clear()
        if self.dropped or self._writer.is_alive():
            suffix = ", and a write did not finish" if self._writer.is_alive() else ""
            logger.warning("The review queue dropped %d items%s.", self.dropped, suffix)

    def _run_batch_write_loop(self) -> None:
        # One batch per interval bounds the CPU time that this thread takes from checks during a traffic burst.
        while not self._close_event.wait(_FLUSH_INTERVAL_S):
            self._write_batch()
        self.flush()

    def _write_batch(self) -> bool:
        """Write up to `_BATCH_SIZE` items and all traffic counts. Returns whether the write succeeded."""
        with self._write_lock:
            with self._buffer_lock:
                batch, self._items = self._items[:_BATCH_SIZE], self._items[_BATCH_SIZE:]
                traffic_counts, self._traffic_counts = self._traffic_counts, Counter()
            try:
                if time.monotonic() >= self._next_expiry_time:
                    self.queue.delete_expired_rows()
                    self._next_expiry_time = time.monotonic() + _EXPIRY_INTERVAL_S
                if batch or traffic_counts:
                    self.queue.add_items(batch, traffic_counts)
            except Exception as error:
                with self._buffer_lock:
                    self._traffic_counts += traffic_counts  # counts use little memory, so they are kept for a retry
                    self._count_dropped_items(batch)
                if not self._last_write_failed:
                    reason = error if isinstance(error, PromptweirError) else type(error).__name__
                    logger.warning("Verdicts are not being recorded for review. %s", reason)
                self._last_write_failed = True
            else:
                self._last_write_failed = False
            return not self._last_write_failed

    def _buffer_item(self, item: ReviewItem) -> None:
        max_items = MAX_BUFFERED_BLOCKS if item.verdict_id else MAX_BUFFERED_ITEMS
        if len(self._items) < max_items and not self._close_event.is_set():
            self._items.append(item)
        else:
            self._count_dropped_items([item])

    def _count_dropped_items(self, items: list[ReviewItem]) -> None:
        self.dropped += len(items)
        for item in items:
            for outcome in ("dropped", "dropped_blocks") if item.verdict_id else ("dropped",):
                self._traffic_counts[get_bucket_start(time.time()), outcome] += 1
