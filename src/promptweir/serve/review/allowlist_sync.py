"""Copies the queue's harmless labels into a worker's allowlist."""

import threading
from contextlib import AbstractContextManager

from promptweir.serve.guard_manager import GuardManager
from promptweir.serve.polling import run_polling_thread
from promptweir.store.queue import ReviewQueue

_RETRY_INTERVAL_S = 2.0


def watch_harmless_labels(queue: ReviewQueue, guard_manager: GuardManager) -> AbstractContextManager[None]:
    """Poll `queue` while the context is active. While the database is unavailable, the loaded entries are kept."""
    loaded_revision = None

    def sync_allowlist(_stop_event: threading.Event) -> None:
        nonlocal loaded_revision
        if (revision := queue.get_label_revision()) != loaded_revision:
            guard_manager.replace_labeled_entries(queue.get_allowlist_entries())
            loaded_revision = revision

    return run_polling_thread(sync_allowlist, "Keeping the loaded allowlist", retry_interval_s=_RETRY_INTERVAL_S)
