"""Start uvicorn, with one worker process or several."""

import gc
import json
import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import uvicorn
from uvicorn.supervisors import Multiprocess

from promptweir.core.errors import SettingsError
from promptweir.core.settings import Settings
from promptweir.core.settings.serve import ServeSettings
from promptweir.enforcement.decision import is_shadow_mode
from promptweir.serve.auth import require_key_for_non_loopback_host
from promptweir.serve.http_protocol import HeaderTimeoutProtocol
from promptweir.serve.observability.metrics import MULTIPROCESS_DIRECTORY_VARIABLE
from promptweir.serve.settings_reloader import ReloadableApp

_WORKER_OPTIONS_VARIABLE = "_PROMPTWEIR_OPTIONS"
"""The environment variable that passes the command-line options to spawned workers."""
_SWITCH_INTERVAL_S = 0.001
"""A short check releases the GIL dozens of times, and by default waits 5 ms each time while a long check runs."""
_KEEP_ALIVE_S = 75  # longer than the idle timeouts of clients and load balancers, so that they close first


class _WorkerSupervisor(Multiprocess):
    def handle_hup(self) -> None:
        """Forward the signal. By default uvicorn replaces the workers, which closes their clients' connections."""
        for process in self.processes:
            if process.pid is not None:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGHUP)


def run_server(config_path: Path | None, overrides: dict[str, Any]) -> None:
    settings = Settings.load(config_path, **overrides)
    serve_settings = settings.serve
    require_key_for_non_loopback_host(settings)
    _require_free_port(serve_settings)
    app = _initialize_process(config_path, overrides)  # also with several workers, to report an error once
    options: dict[str, Any] = {
        "host": serve_settings.host,
        "port": serve_settings.port,
        "lifespan": "on",
        "http": HeaderTimeoutProtocol,
        "ws": "none",
        "access_log": False,  # a URL can hold a prompt
        "server_header": False,
        "proxy_headers": "FORWARDED_ALLOW_IPS" in os.environ,
        "timeout_keep_alive": _KEEP_ALIVE_S,
        "timeout_graceful_shutdown": serve_settings.shutdown_timeout_s,
    }
    print(_format_startup_message(serve_settings, app.model_version), file=sys.stderr)
    if serve_settings.workers == 1:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn re-raises the signal after shutdown
        uvicorn.run(app, workers=1, **options)
        return
    del app
    gc.collect()
    with TemporaryDirectory(prefix="promptweir-metrics-") as metrics_directory:
        os.environ |= {
            MULTIPROCESS_DIRECTORY_VARIABLE: metrics_directory,
            _WORKER_OPTIONS_VARIABLE: json.dumps([config_path, overrides], default=os.fspath),
        }
        config = uvicorn.Config(
            f"{__name__}:create_worker_app", factory=True, workers=serve_settings.workers, **options
        )
        _WorkerSupervisor(config, sockets=[config.bind_socket()]).run()


def create_worker_app() -> ReloadableApp:
    return _initialize_process(*json.loads(os.environ[_WORKER_OPTIONS_VARIABLE]))


def _initialize_process(config_path: Path | None, overrides: dict[str, Any]) -> ReloadableApp:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the application's lifespan installs its handler
    return ReloadableApp(partial(Settings.load, config_path, **overrides))


def _require_free_port(serve_settings: ServeSettings) -> None:
    """Fail before a model is loaded if the address is unavailable."""
    family = socket.AF_INET6 if ":" in serve_settings.host else socket.AF_INET
    try:
        socket.create_server((serve_settings.host, serve_settings.port), family=family).close()
    except OSError as error:
        raise SettingsError(
            f"Cannot listen on {serve_settings.host} port {serve_settings.port}: {error.strerror}"
        ) from None


def _format_startup_message(serve_settings: ServeSettings, model_version: str) -> str:
    host = f"[{serve_settings.host}]" if ":" in serve_settings.host else serve_settings.host
    url = f"http://{host}:{serve_settings.port}"
    lines = [f"Model {model_version} passed its self-test. The API is described at {url}/docs"]
    if target := serve_settings.upstream or serve_settings.llm:
        lines.append(f"Guarding {target}. The base URL for an OpenAI client is {url}/v1")
    if is_shadow_mode(serve_settings):
        lines.append("Shadow mode: decisions are recorded, and nothing is blocked.")
    return "\n".join(lines)
