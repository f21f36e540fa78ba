"""A background thread that calls a function at a fixed interval."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from promptweir.core.errors import PromptweirError

logger = logging.getLogger("promptweir")

_POLL_INTERVAL_S = 1.0
_RETRY_INTERVAL_S = 15.0
_JOIN_TIMEOUT_S = 5.0


@contextmanager
def run_polling_thread(
    task: Callable[[threading.Event], None], error_prefix: str, *, retry_interval_s: float = _RETRY_INTERVAL_S
) -> Iterator[None]:
    """Call `task` once a second while the context is active. Its argument is an event that is set at shutdown.

    An exception is logged after `error_prefix`, unless it repeats the previous one, and delays the next call.
    """
    stop_event = threading.Event()

    def run_polling_loop() -> None:
        interval_s, last_reason = 0.0, ""
        while not stop_event.wait(interval_s):
            try:
                task(stop_event)
                interval_s, last_reason = _POLL_INTERVAL_S, ""
            except Exception as error:
                reason = str(error) if isinstance(error, PromptweirError) else type(error).__name__
                if reason != last_reason:
                    logger.warning("%s: %s", error_prefix, reason)
                interval_s, last_reason = retry_interval_s, reason

    thread = threading.Thread(target=run_polling_loop, name=f"promptweir-{task.__name__}", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(_JOIN_TIMEOUT_S)  # tasks write atomically, so the process may exit while one is running
