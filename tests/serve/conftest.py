from contextlib import ExitStack

import httpx2
import pytest

from promptweir import Settings
from promptweir.serve.app import create_app
from tests.serve.servers import MockProvider, RunningService, run_server


@pytest.fixture(scope="session")
def shared_provider():
    provider = MockProvider()
    with run_server(provider, lifespan="off") as provider.url:
        yield provider


@pytest.fixture
def provider(shared_provider):
    shared_provider.reset_state()
    return shared_provider


@pytest.fixture(scope="module")
def start_service(shared_provider, tmp_path_factory):
    """A function that starts a proxy for the mock provider with the given settings. Equal settings reuse it."""
    services = {}
    with ExitStack() as exit_stack:

        def start_or_reuse_service(general_settings=None, **serve):
            if (key := repr((general_settings, serve))) not in services:
                log_path = tmp_path_factory.mktemp("serve") / "decisions.jsonl"
                serve = {"upstream": f"{shared_provider.url}/v1", "decision_log": log_path} | serve
                app = create_app(Settings(serve=serve, **general_settings or {}))
                url = exit_stack.enter_context(run_server(app))
                services[key] = RunningService(
                    url, exit_stack.enter_context(httpx2.Client(base_url=url, timeout=300)), app, log_path
                )
            return services[key]

        yield start_or_reuse_service


@pytest.fixture
def service(start_service, provider):
    return start_service()
