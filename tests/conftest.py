import os

import pytest
from hypothesis import settings

from promptweir import Guard

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("PROMPTWEIR_")]:
    del os.environ[name]


@pytest.fixture(scope="session")
def guard():
    return Guard()
