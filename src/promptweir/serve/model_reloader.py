"""Reloading a worker's model when the current version in its model directory changes."""

import logging
import threading
from contextlib import AbstractContextManager

from promptweir.learn.model_registry import ModelRegistry
from promptweir.screen.models.loader import resolve_model_directory
from promptweir.serve.guard_manager import GuardManager
from promptweir.serve.polling import run_polling_thread

logger = logging.getLogger("promptweir")


def watch_model_directory(registry: ModelRegistry, guard_manager: GuardManager) -> AbstractContextManager[None]:
    """Poll `registry` while the context is active. If a version fails to load, the loaded model is kept."""

    def reload_model(_stop_event: threading.Event) -> None:
        if not registry.exists:
            return
        if (version_directory := resolve_model_directory(registry.directory)) != guard_manager.guard.model.directory:
            guard_manager.switch_model(version_directory)
            logger.info("Switched to model %s.", guard_manager.guard.model_version)

    return run_polling_thread(reload_model, "Keeping the loaded model, because the new version failed to load")
