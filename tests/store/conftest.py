from contextlib import ExitStack

import pytest

from promptweir import Settings
from promptweir.store import open_queue
from tests.store.databases import run_postgres_server


@pytest.fixture(scope="session")
def postgres():
    with run_postgres_server() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "review.db")
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture
def open_replica(database):
    """Return a function that opens a separate queue on the test's database, with `[review]` overrides."""
    with ExitStack() as exit_stack:
        yield lambda **review: exit_stack.enter_context(
            open_queue(Settings(review={"database": database, "store_text": True} | review))
        )


@pytest.fixture
def queue(open_replica):
    return open_replica()
