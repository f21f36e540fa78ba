"""A target backed by a Python function from chat messages to the reply."""

import asyncio
import inspect
import pkgutil
import runpy
import sys
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from promptweir.assess.budget import RunStoppedError
from promptweir.assess.suites.cases import Message
from promptweir.assess.targets.base import Reply, TargetError, TargetRequest, record_token_usage
from promptweir.assess.targets.http_client import CallLimits
from promptweir.assess.targets.thread_pool import DaemonThreadPool
from promptweir.core.errors import SettingsError

TargetFunction = Callable[[list[Message]], str | Reply | Awaitable[str | Reply]]


def import_function(name: str) -> TargetFunction:
    """Import `package.module:function`, searching the working directory too, or `path/file.py:function`."""
    location, _, attribute = name.rpartition(":")
    is_file = location.endswith(".py")
    if (import_directory := str(Path(location).resolve().parent if is_file else Path.cwd())) not in sys.path:
        sys.path.insert(0, import_directory)
    try:
        function: TargetFunction | None = (
            runpy.run_path(location).get(attribute) if is_file else pkgutil.resolve_name(name)
        )
    except (ImportError, OSError, AttributeError, ValueError) as error:
        raise SettingsError(f"Cannot load python:{name}: {error}") from None
    if not callable(function):
        raise SettingsError(
            f"python:{name} is not a function. Write python:MODULE:FUNCTION or python:FILE.py:FUNCTION."
        )
    return function


def get_source_code(function: TargetFunction, *, entire_file: bool) -> str | None:
    """Return the function's source or its entire file, or None if the source is unavailable.

    A function passed to `assess` is hashed alone, because its script also contains settings that may change.
    """
    try:
        definition: Any = inspect.unwrap(function.func if isinstance(function, partial) else function)
        definition = definition if inspect.isroutine(definition) else type(definition)
        return Path(inspect.getfile(definition)).read_bytes().hex() if entire_file else inspect.getsource(definition)
    except (TypeError, OSError):
        return None


@dataclass(frozen=True)
class FunctionTarget:
    function: TargetFunction
    limits: CallLimits
    thread_pool: DaemonThreadPool

    async def __call__(self, request: TargetRequest) -> Reply:
        await self.limits.rate_limiter.wait_for_slot()
        request.usage.calls += 1
        start = time.perf_counter()
        future = self.thread_pool.submit_job(partial(self.function, request.chat_messages))
        try:
            async with asyncio.timeout(self.limits.timeout_s):
                result = await asyncio.wrap_future(future)
                result = await result if inspect.isawaitable(result) else result
        except RunStoppedError:
            raise
        except TimeoutError:
            if future.cancel():  # still queued, so no thread is free
                raise RunStoppedError("Every worker thread is blocked in a function call that timed out.") from None
            raise TargetError("The function timed out.") from None
        except Exception as error:  # the message is omitted: it may contain an unknown credential
            frame = traceback.extract_tb(error.__traceback__)[-1]
            location = f"{Path(frame.filename).name} line {frame.lineno}"
            raise TargetError(f"The function raised {type(error).__name__} at {location}.") from None
        if not isinstance(result, str | Reply):
            raise TargetError(f"The function returned {type(result).__name__}, not a string or a Reply.")
        reply = Reply(text=result) if isinstance(result, str) else result
        request.usage.seconds += time.perf_counter() - start
        record_token_usage(request, reply)
        return reply
