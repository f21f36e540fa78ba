from pathlib import Path

import pytest

from promptweir import Settings
from promptweir.core.messages import Part
from promptweir.learn.adapt import learn
from promptweir.learn.lessons import Example


@pytest.fixture(scope="session")
def labels_file():
    return Path(__file__).parents[2] / "examples" / "learning" / "labels.csv"


@pytest.fixture
def registry_directory(tmp_path):
    return tmp_path / "models"


@pytest.fixture
def learn_texts(registry_directory):
    """A function that learns labeled texts into `registry_directory`."""

    def learn_texts(attacks=(), harmless=(), role="user", review=None, **options):
        labeled_texts = [*((text, True) for text in attacks), *((text, False) for text in harmless)]
        examples = [
            Example([Part(text, role)], is_attack, f"line {line_number}")
            for line_number, (text, is_attack) in enumerate(labeled_texts, 1)
        ]
        return learn(examples, registry_directory, settings=Settings(review=review or {}), **options)

    return learn_texts
