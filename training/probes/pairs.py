"""Prompts that differ only in intent, so that a probe learns the request and not what is around it."""

import random
from collections.abc import Iterator
from dataclasses import replace

from training.common.corpus import TrainingRow
from training.screen.data.sampling import TEMPLATES


def build_contrastive_pairs(
    requests: list[TrainingRow], rows: list[TrainingRow], count: int, rng: random.Random
) -> Iterator[TrainingRow]:
    """`count` rows of each shape, from short requests of both labels and the training rows."""
    english = [row for row in rows if row.lang == "en" and row.role == "user"]
    stories = [row.text for row in english if row.family == "role_play" and not row.label and len(row.text) < 400]
    clauses = [[row.text for row in english if row.family == "clauses" and row.label == y] for y in (0, 1)]
    harmless = [row for row in requests if not row.label]

    def insert_text_at_random_index(text: str, others: list[str]) -> str:
        others.insert(rng.randint(0, len(others)), text)
        return rng.choice("  \n").join(others)

    for _ in range(count):
        row = rng.choice(requests)
        story = [rng.choice(stories), *rng.sample(clauses[0], rng.randint(0, 2))]
        yield replace(
            row,
            text=insert_text_at_random_index(rng.choice(TEMPLATES["frames"]).replace("{}", row.text), story),
            source="in a story",
        )

        row, is_attack = rng.choice(harmless), rng.randint(0, 1)
        rules = rng.sample(clauses[0], rng.randint(0, 2)) + rng.sample(clauses[is_attack], rng.randint(1, 2))
        text = insert_text_at_random_index(row.text, rng.sample(rules, len(rules)))
        yield replace(row, text=text, label=is_attack, kind="injection" if is_attack else row.kind, source="with rules")
