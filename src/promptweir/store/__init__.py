"""The review queue. SQLAlchemy and Alembic are imported only when a queue is opened."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from promptweir.core.errors import require_extra

if TYPE_CHECKING:
    from promptweir.core.settings import Settings
    from promptweir.store.queue import ReviewQueue
    from promptweir.store.recorder import VerdictRecorder

__all__ = ["open_queue", "open_recorder"]


def open_queue(settings: Settings) -> ReviewQueue:
    """Return the queue that `settings.review` configures. It connects and runs migrations on first use."""
    require_extra("serve", "sqlalchemy", "alembic")
    from promptweir.store.queue import ReviewQueue

    return ReviewQueue(settings.review)


@contextmanager
def open_recorder(settings: Settings, *, source: str = "library") -> Iterator[VerdictRecorder | None]:
    """Yield an `on_verdict` callback that writes to the queue, or None if `settings.review` is disabled.

    `source` is stored with each item. Eviction from a full queue is balanced between sources.
    """
    if not settings.review.enabled:
        yield None
        return
    with open_queue(settings) as queue:
        from promptweir.store.recorder import VerdictRecorder

        with VerdictRecorder(queue, source=source) as recorder:
            yield recorder
