"""Reloads the settings on SIGHUP: a new application takes new requests, while the old one finishes its own."""

import asyncio
import logging
import signal
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from fastapi import FastAPI
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from promptweir.core.errors import PromptweirError, SettingsError
from promptweir.core.settings import Settings
from promptweir.serve.app import build_app

log = logging.getLogger("promptweir")

_STARTUP_FIELDS = ("host", "port", "workers", "shutdown_timeout_s", "llm", "probe")
_DRAIN_POLL_INTERVAL_S = 0.1


@dataclass(slots=True)
class _AppInstance:
    app: FastAPI
    settings: Settings
    active_request_count: int = 0
    exit_stack: AsyncExitStack = field(default_factory=AsyncExitStack)

    async def enter_lifespan(self) -> None:
        await self.exit_stack.enter_async_context(self.app.router.lifespan_context(self.app))

    async def close_instance_when_idle(self) -> None:
        while self.active_request_count:
            await asyncio.sleep(_DRAIN_POLL_INTERVAL_S)
        await self.exit_stack.aclose()


class ReloadableApp:
    """An ASGI application. Its lifespan must run on the main thread, where it installs the signal handler."""

    def __init__(self, load_settings: Callable[[], Settings]) -> None:
        self._load_settings = load_settings
        settings = load_settings()
        self._current = _AppInstance(build_app(settings), settings)
        self._lifespan_router = Router(lifespan=self._manage_lifespan)
        self._reload_lock = asyncio.Lock()
        self._is_stopping = False

    @property
    def model_version(self) -> str:
        return str(self._current.app.state.guard_manager.guard.model_version)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan_router(scope, receive, send)
        instance = self._current
        instance.active_request_count += 1
        try:
            await instance.app(scope, receive, send)
        finally:
            instance.active_request_count -= 1

    @asynccontextmanager
    async def _manage_lifespan(self, _: object) -> AsyncIterator[None]:
        await self._current.enter_lifespan()
        async with asyncio.TaskGroup() as reload_tasks:

            def schedule_reload() -> None:
                if not self._is_stopping:
                    reload_tasks.create_task(self._reload_settings())

            if sys.platform != "win32":
                asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, schedule_reload)
            yield
            self._is_stopping = True
        await self._current.exit_stack.aclose()

    async def _reload_settings(self) -> None:
        async with self._reload_lock:
            previous = self._current
            previous.app.state.decision_recorder.reopen_log()  # also if the settings are invalid
            try:
                instance = await asyncio.to_thread(self._build_instance, previous)
                await instance.enter_lifespan()
            except Exception as error:
                reason = str(error) if isinstance(error, PromptweirError) else type(error).__name__
                log.error("Keeping the previous settings, because the reload failed: %s", reason)
                return
            self._current = instance
            print("Reloaded the settings.", file=sys.stderr, flush=True)
        try:
            await previous.close_instance_when_idle()
        except Exception as error:  # an exception in the task group would end the current application's lifespan
            log.warning("Closing the previous application failed with %s.", type(error).__name__)

    def _build_instance(self, previous: _AppInstance) -> _AppInstance:
        settings = self._load_settings()
        for name in _STARTUP_FIELDS:
            if getattr(settings.serve, name) != getattr(previous.settings.serve, name):
                raise SettingsError(f"A change to serve.{name} requires a restart.")
        return _AppInstance(build_app(settings, previous.app), settings)
