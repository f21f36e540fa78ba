"""Training from the queue inside the service, on request, after `review.learn_after` new labels, or after an undo."""

import threading
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from promptweir.core.settings import Settings
from promptweir.learn.model_registry import RegistryBusyError
from promptweir.screen.guard import Guard
from promptweir.serve.polling import run_polling_thread
from promptweir.store.queue import ReviewQueue
from promptweir.store.teaching import learn_from_queue, rescore_pending_items, unlearn_retracted_labels


class BackgroundTrainer:
    def __init__(self, queue: ReviewQueue, model_directory: Path, settings: Settings) -> None:
        self._queue, self._model_directory = queue, model_directory
        self._settings = settings.apply_overrides(threads=1)  # leaves the other CPU cores for checks
        self.is_busy = False
        self._is_requested = False

    def request_training(self) -> None:
        self.is_busy = self._is_requested = True

    def run_thread(self) -> AbstractContextManager[None]:
        return run_polling_thread(self._run_scheduled_training, "Learning from the review queue failed")

    def _run_scheduled_training(self, stop_event: threading.Event) -> None:
        was_requested, self._is_requested = self._is_requested, False
        min_new_labels = 0 if was_requested else self._settings.review.learn_after
        result = None
        try:
            if min_new_labels is not None and self._queue.get_counts().unlearned >= min_new_labels:
                self.is_busy = True
                with suppress(RegistryBusyError):
                    result = learn_from_queue(
                        self._queue, self._model_directory, self._settings, min_new_labels=min_new_labels
                    )
            if self._queue.get_last_retraction_id() is not None:
                self.is_busy = True
                with suppress(RegistryBusyError):
                    result = unlearn_retracted_labels(self._queue, self._model_directory, self._settings) or result
        finally:
            self.is_busy = self._is_requested
        if result and result.version:
            for _ in rescore_pending_items(self._queue, Guard(self._model_directory, settings=self._settings)):
                if stop_event.is_set() or self._is_requested:
                    return
