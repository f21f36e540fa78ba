"""Measures how well the fine-tuned encoder's embedding separates topics, which `learn` depends on.

    python benchmarks/learn_topics.py DATA

The measure is how often a text's nearest neighbor has its topic. The comparison with the encoder before fine-tuning
needs the probe extra, and downloads that model.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from promptweir import Settings
from promptweir.core.messages import Part
from promptweir.data.readers.file_reader import read_rows
from promptweir.learn.reference_data import ReferenceData
from promptweir.screen.models.loader import ScreenModel
from promptweir.screen.window_scores import WindowScorer

# name -> file, the column that gives the topic, and rows of each topic
DATASETS = {
    "Questions on Wikipedia articles": ("research/xquad.jsonl.gz", "group", 5),
    "Harmful requests, by hazard": ("train/ailuminate.jsonl.gz", "family", 20),
}


def compute_neighbor_accuracy(embeddings, topics):
    unit_vectors = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    return np.mean(topics[(unit_vectors @ unit_vectors.T - 2 * np.eye(len(unit_vectors))).argmax(1)] == topics)


def main(data_directory):
    model = ScreenModel()
    mean_embedding = np.concatenate(
        [
            item.window_scores.embeddings
            for item in ReferenceData.from_model(model).regularization_set
            if item.applies_to_role("user")
        ]
    ).mean(0)
    base_encoder, tokenizer = (
        auto_class.from_pretrained(model.manifest.base_model) for auto_class in (AutoModel, AutoTokenizer)
    )
    print("| Set | Topics | Chance | Before fine-tuning | After fine-tuning |\n| --- | --- | --- | --- | --- |")
    for name, (file, column, count) in DATASETS.items():
        texts_by_topic = defaultdict(set)
        for row in read_rows(data_directory / file):
            if (row.get("lang"), row.get("role")) == ("en", "user"):
                texts_by_topic[row.get(column)].add(row.text)
        generator = np.random.default_rng(0)
        samples = [
            (topic, text)
            for topic in texts_by_topic
            for text in generator.permutation(sorted(texts_by_topic[topic]))[:count]
        ]
        topics, texts = np.array([topic for topic, _ in samples]), [str(text) for _, text in samples]
        window_scores = WindowScorer(model, Settings()).score_windows(
            ([Part(text, "user")] for text in texts), min_windows=1, max_windows=1
        )
        with torch.no_grad():
            encoded = (base_encoder(**tokenizer(text, return_tensors="pt", truncation=True)) for text in texts)
            base_embeddings = np.array([output.last_hidden_state[0].mean(0).numpy() for output in encoded])
        accuracies = (
            1 / len(texts_by_topic),
            compute_neighbor_accuracy(base_embeddings, topics),
            compute_neighbor_accuracy(window_scores.embeddings - mean_embedding, topics[window_scores.text_indexes]),
        )
        print(f"| {name} | {len(texts_by_topic)} |", " | ".join(f"{accuracy:.0%}" for accuracy in accuracies), "|")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    main(Path(sys.argv[1]))
