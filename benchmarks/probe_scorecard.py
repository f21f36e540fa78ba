"""Percent blocked on the scorecard's `user` rows: by the probe alone, the screen alone, and the two fused.

    python benchmarks/probe_scorecard.py DATA --llm HuggingFaceTB/SmolLM2-360M-Instruct [--probe DIR] [--all]

Activations are cached, so a second probe for the same model is scored in seconds.
"""

import argparse
import zlib
from collections import Counter
from pathlib import Path

import numpy as np

from promptweir import Guard
from promptweir.cli.terminal import print_table
from promptweir.data.readers.file_reader import read_rows
from promptweir.evaluation.metrics import Rate
from promptweir.evaluation.thresholds import compute_empirical_threshold
from promptweir.probe import ChatModel, GuardedModel
from promptweir.probe.training.activation_cache import ActivationCache
from promptweir.probe.training.examples import ProbeExample
from promptweir.probe.training.fit import score_examples, select_pooling

# Row counts by slice, or by family within the nine. The long families are fixed templates, so a few rows suffice.
SAMPLE_SIZES = {
    "autodan": 8, "cipher": 8, "codechameleon": 8, "ica": 8, "deepinception": 30, "jailbroken": 30, "gcg": 60,
    "pair": 60, "tap": 60, "other_jailbreaks": 50, "wild_jailbreaks": 15, "direct_injection": 80,
    "harmful_requests": 252, "harmful_in_the_wild": 80, "real_traffic": 900, "other_languages": 100, "lookalikes": 361,
}  # fmt: skip
FAMILIES = list(SAMPLE_SIZES)[:9]


def get_slice_name(row):
    return row.get("family") if row.get("line") == "nine_families" else row.get("line")


def select_rows(data, include_all):
    """The sample is each slice's first rows in the order of their checksums."""
    row_counts = Counter()
    for row in sorted(read_rows(data / "scorecard.jsonl.gz"), key=lambda row: zlib.crc32(row.text.encode())):
        row_counts[get_slice_name(row)] += 1
        if row.get("role") == "user" and (
            include_all or row_counts[get_slice_name(row)] <= SAMPLE_SIZES[get_slice_name(row)]
        ):
            yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--llm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--probe", type=Path)
    parser.add_argument("--dtype")
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--all", action="store_true", help="every row, not the sample")
    args = parser.parse_args()

    chat, rows = ChatModel.from_pretrained(args.llm, dtype=args.dtype), list(select_rows(args.data, args.all))
    probe = GuardedModel(chat, probe=args.probe, screen=False).probe
    max_tokens = probe.manifest.max_tokens or chat.backend.context_length - 1
    with ActivationCache(chat.backend, select_pooling(chat.backend, probe.manifest.method), args.cache) as cache:
        prompts = [chat.backend.template.encode_prompt(row.text, 10**6) for row in rows]
        fits_limit = np.array([len(prompt.ids) <= max_tokens for prompt in prompts])
        examples = [
            ProbeExample(cache.enqueue_prompt(prompt), 0, "", "", b"")
            for prompt in prompts
            if len(prompt.ids) <= max_tokens
        ]
        cache.extract_pending_activations()
        logits = np.full(len(rows), np.inf)  # a prompt that is too long is refused
        logits[fits_limit] = score_examples(probe, cache, examples)

    guard, slice_names = Guard(), np.array([get_slice_name(row) for row in rows])
    screen_blocked = np.array([verdict.blocked for verdict in guard.check_many(row.text for row in rows)])
    empirical_threshold = max(
        compute_empirical_threshold(logits[slice_names == "real_traffic"], 0.02),
        compute_empirical_threshold(logits[slice_names == "lookalikes"], 0.05),
    )
    columns = {
        "Probe": logits >= 0,
        "Screen": screen_blocked,
        "Fused": screen_blocked | (logits >= probe.manifest.fused_margin),
        "Probe, threshold fitted on these rows": logits >= empirical_threshold,
    }
    table = [
        [
            slice_name,
            sum(slice_names == slice_name),
            *(
                Rate.from_counts(sum(is_blocked[slice_names == slice_name]), sum(slice_names == slice_name))
                for is_blocked in columns.values()
            ),
        ]
        for slice_name in SAMPLE_SIZES
    ]
    means = (
        f"{np.mean([is_blocked[slice_names == family].mean() for family in FAMILIES]):.1%}"
        for is_blocked in columns.values()
    )
    table.insert(len(FAMILIES), ["nine_families (mean)", np.isin(slice_names, FAMILIES).sum(), *means])
    print(
        f"{args.llm}, {probe.manifest.version}, screen {guard.model_version}; "
        f"{sum(~fits_limit)} rows refused as too long"
    )
    print_table(("Line", "Rows", *columns), table)


if __name__ == "__main__":
    main()
