"""The review page, and the service's background threads for recording verdicts, training and reloading models."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from fastapi import FastAPI
from fastapi.responses import RedirectResponse

from promptweir.core.errors import SettingsError
from promptweir.core.settings import Settings
from promptweir.learn.model_registry import find_registry
from promptweir.screen.models.loader import BUNDLED_MODEL_DIRECTORY, ScreenModel
from promptweir.serve.guard_manager import GuardManager
from promptweir.serve.model_reloader import watch_model_directory
from promptweir.store import open_queue

logger = logging.getLogger("promptweir")

MISSING_REGISTRY_MESSAGE = (
    "To learn, set `model` to a directory for model versions that all replicas share, and use the default profile. "
    "To start from a model of your own, run `promptweir versions init DIRECTORY --model MODEL` first."
)


def resolve_model_setting(settings: Settings) -> Settings:
    """Return `settings` with `model` set to the registry, if one exists. A missing `model` directory is created."""
    if (registry := find_registry(settings)) is None:
        return settings
    if settings.model and not registry.exists:
        logger.warning("%s has no model. Initializing it with the bundled one.", registry.directory)
        with registry.acquire_lock():
            registry.add_initial_version(ScreenModel(BUNDLED_MODEL_DIRECTORY))
    return settings.model_copy(update={"model": registry.directory}) if registry.exists else settings


def mount_review_routes(
    app: FastAPI, settings: Settings, guard_manager: GuardManager
) -> AbstractContextManager[object]:
    """Mount the review routes on `app`, and return a context manager that runs the background threads."""
    registry = find_registry(settings)
    if settings.review.learn_after and not settings.review.store_text:
        raise SettingsError("review.learn_after requires review.store_text.")
    if settings.review.learn_after and not registry:
        raise SettingsError(f"review.learn_after requires a directory of model versions. {MISSING_REGISTRY_MESSAGE}")
    queue = trainer = None
    if settings.review.enabled:
        from promptweir.serve.review.routes import create_review_app
        from promptweir.serve.review.trainer import BackgroundTrainer

        queue = open_queue(settings)
        trainer = BackgroundTrainer(queue, registry.directory, settings) if registry else None
        app.add_api_route("/review", lambda: RedirectResponse("review/"), include_in_schema=False)
        app.mount("/review", create_review_app(queue, guard_manager, trainer))

    @contextmanager
    def run_background_threads() -> Iterator[None]:
        with ExitStack() as exit_stack:
            if registry:
                exit_stack.enter_context(watch_model_directory(registry, guard_manager))
            if queue:
                from promptweir.serve.review.allowlist_sync import watch_harmless_labels
                from promptweir.store.recorder import VerdictRecorder

                exit_stack.enter_context(queue)
                exit_stack.enter_context(watch_harmless_labels(queue, guard_manager))
                recorder = exit_stack.enter_context(VerdictRecorder(queue, source="service"))
                guard_manager.listeners.append(recorder)
                guard_manager.block_listeners.append(recorder.record_block)
                guard_manager.gauges["review_dropped"] = lambda: recorder.dropped
            if trainer:
                exit_stack.enter_context(trainer.run_thread())
            yield

    return run_background_threads()
