import asyncio
import os

import pytest

from tests.serve.conftest import provider, service, shared_provider, start_service  # noqa: F401

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}


@pytest.fixture(scope="session")
def loop():
    """One event loop for all tests, because the frameworks share connections that are bound to it."""
    with asyncio.Runner() as runner:
        yield runner
