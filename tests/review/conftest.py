from contextlib import ExitStack
from dataclasses import dataclass

import httpx2
import pytest

from promptweir import Settings
from promptweir.learn.model_registry import ModelRegistry
from promptweir.serve.app import create_app
from promptweir.store import open_queue
from promptweir.store.queue import ReviewQueue
from tests.serve.servers import run_server

REVIEWERS = {"ana": "a long password", "ben": "another long password"}


@dataclass
class ReviewService:
    url: str
    queue: ReviewQueue
    exit_stack: ExitStack

    def create_client(self, reviewer=None):
        """Return an HTTP client for the review API, signed in as `reviewer` unless that is None."""
        client = self.exit_stack.enter_context(httpx2.Client(base_url=f"{self.url}/review/api/", timeout=300))
        client.headers["X-Review-Token"] = "none"
        if reviewer:
            response = client.post("login", json={"name": reviewer, "password": REVIEWERS[reviewer]})
            client.headers["X-Review-Token"] = response.json()["token"]
        return client


@pytest.fixture
def start_service(tmp_path):
    with ExitStack() as exit_stack:

        def start_service(model=None, upstream=None, **overrides):
            review = {"database": str(tmp_path / "review.db"), "store_text": True, "reviewers": REVIEWERS} | overrides
            settings = Settings(
                model=model, review=review, serve={"decision_log": tmp_path / "decisions.jsonl", "upstream": upstream}
            )
            url = exit_stack.enter_context(run_server(create_app(settings)))
            return ReviewService(url, exit_stack.enter_context(open_queue(settings)), exit_stack)

        yield start_service


@pytest.fixture
def service(start_service):
    return start_service()


@pytest.fixture
def registry(tmp_path, guard):
    registry = ModelRegistry(tmp_path / "models")
    with registry.acquire_lock():
        registry.add_initial_version(guard.model)
    return registry
