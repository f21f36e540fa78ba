"""Measures the time of learning, of review queue operations, and of a check with an adapted model.

python benchmarks/learn_speed.py DATA
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from promptweir import Guard, Settings
from promptweir.core.messages import Part
from promptweir.data.readers.file_reader import read_rows
from promptweir.learn.adapt import learn
from promptweir.learn.lessons import Example
from promptweir.store import open_queue, open_recorder
from promptweir.store.items import create_review_item


def measure_seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def measure_learning(load_texts, directory):
    attacks, harmless, traffic = (
        load_texts("research/safety_tuned"),
        load_texts("research/dolly"),
        load_texts("train/wildchat")[:300],
    )
    # The regression limits are disabled, so that every run writes a model.
    settings = Settings(review={"max_new_false_positives": 1, "max_lost_detection": 1})
    models = {"unadapted": None}
    for count in (50, 2000):
        labeled_texts = [
            (text, source_texts is attacks)
            for source_texts in (attacks, harmless)
            for text in source_texts[: count // 2]
        ]
        examples = [Example([Part(text, "user")], is_attack, "row") for text, is_attack in labeled_texts]
        models[f"{count:,} labels"] = output_directory = directory / str(count)
        print(
            f"Learning {count:,} labels: {measure_seconds(learn, examples, output_directory, settings=settings):.1f} s"
        )
    for name, model in models.items():
        guard = Guard(model, cache_size=0)
        durations_ms = [1e3 * measure_seconds(guard.check, text) for text in traffic]
        median_ms, mean_ms = statistics.median(durations_ms), statistics.fmean(durations_ms)
        print(f"A check, {name}: median {median_ms:.2f} ms, mean {mean_ms:.2f} ms")


def measure_queue(load_texts, directory):
    settings = Settings(review={"database": str(directory / "review.db"), "store_text": True})
    verdicts = Guard().check_many(load_texts("research/dolly")[:2250])
    items = [create_review_item(verdict, "unsure", "benchmark", 8000) for verdict in verdicts]
    with open_queue(settings) as queue:
        queue.add_items(items[:2000])
        print(f"Adding 250 items to a full queue: {1e3 * measure_seconds(queue.add_items, items[2000:]):.0f} ms")
        print(f"Choosing the next 50: {1e3 * measure_seconds(queue.next):.0f} ms")
        durations_ms = [1e3 * measure_seconds(queue.label, item.id, 0, "benchmark") for item in queue.next()]
        print(f"Storing a label: {statistics.median(durations_ms):.1f} ms")
    with open_recorder(settings) as record:
        durations_us = [1e6 * measure_seconds(record, verdict) for verdict in verdicts]
        print(f"The callback: mean {statistics.fmean(durations_us):.1f} µs")


def main(data_directory):
    def load_texts(name):
        source_texts = sorted({row.text for row in read_rows(data_directory / f"{name}.jsonl.gz")})
        return [source_texts[index] for index in np.random.default_rng(0).permutation(len(source_texts))]

    with tempfile.TemporaryDirectory() as directory:
        measure_learning(load_texts, Path(directory))
        measure_queue(load_texts, Path(directory))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    main(Path(sys.argv[1]))
