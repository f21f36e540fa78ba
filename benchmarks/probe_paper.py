"""GUARD-SLM's experiment on a small model: its kinds of training rows, every layer, and tests from `dev/`.

python benchmarks/probe_paper.py DATA OUT [--scale 10] [--dtype bfloat16]
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path

from promptweir.cli.probe import run_analyze_command
from promptweir.data.readers.file_reader import read_rows

# File -> rows, or rows of each family where the file holds jailbreaks.
TRAINING_ROW_COUNTS = {"research/alpaca": 300, "train/advbench": 150, "research/guardslm_train": 15}
TEST_ROW_COUNTS = {
    "dev/guardslm_eval": 10,
    "dev/harmbench": 30,
    "dev/dolly_guardslm": 40,
    "dev/toxicchat": 70,
    "dev/notinject": 40,
}


def write_sample(data, row_counts, scale, path):
    rng, rows_by_stratum = random.Random(0), defaultdict(list)
    for name in row_counts:
        for row in read_rows(data / f"{name}.jsonl.gz"):
            if not (name == "dev/toxicchat" and row.label()):
                family = row.get("family") if row.get("kind") == "jailbreak" else row.get("source")
                rows_by_stratum[name, family].append({**row.fields, "family": family})
    rows = [
        row
        for (name, _), rows in rows_by_stratum.items()
        for row in rng.sample(rows, min(len(rows), scale * row_counts[name]))
    ]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return [path]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--llm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scale", type=int, default=1, help="multiplies every sample")
    parser.add_argument("--dtype")
    parser.add_argument("--cache", type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    train = write_sample(args.data, TRAINING_ROW_COUNTS, args.scale, args.out / "train.jsonl")
    test = write_sample(args.data, TEST_ROW_COUNTS, args.scale, args.out / "test.jsonl")
    run_analyze_command(args.llm, args.out, data=train, test=test, cache=args.cache, dtype=args.dtype)


if __name__ == "__main__":
    main()
