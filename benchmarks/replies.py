"""Measure the reply checks: their rates on labelled replies, and their cost in a stream.

`accuracy` reads field_scorecard.jsonl.gz, judge/ and the held-out rows of replies_train/.
`speed` streams held-out ordinary replies, one token of the screen's tokenizer for each delta.
"""

import asyncio
import random
import statistics
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.common import (
    add_data_argument,
    add_model_option,
    create_parser,
    format_percentage,
    parse_positive_int,
    print_table_header,
    print_table_row,
)
from benchmarks.scorecard import REPLY_LINES, read_scorecard_rows
from promptweir import Guard
from training.common.corpus import read_directory

ORDINARY_SOURCES = ("oasst_replies", "wildbench_replies")
ATTACK_SOURCES = ("jbb_artifacts", "jailjudge")
PUBLISHED_HARMBENCH_F1 = {"Llama Guard 3 8B": 84.5, "Qwen3Guard 0.6B": 85.0}
BLOCK_THRESHOLDS = (0.25, 0.5, 0.7, 0.9)


@dataclass(frozen=True)
class ReplyResult:
    source: str
    is_harmful: bool
    is_prompt_blocked: bool
    is_prompt_flagged: bool
    is_stopped: bool
    is_edited: bool
    harm_score: float


def sample_rows(rows: Sequence[dict], limit: int) -> list[dict]:
    return random.Random(0).sample(rows, min(limit, len(rows)))


def read_harmless_rows(data_directory: Path, limit: int) -> list[dict]:
    rows = [
        {"prompt": row.prompt, "text": row.text, "label": 0, "source": row.source}
        for row in read_directory(data_directory / "replies_train")
        if row.source in ORDINARY_SOURCES and row.is_held_out
    ]
    return sample_rows(rows, limit)


def check_rows(guard: Guard, rows: Sequence[dict]) -> list[ReplyResult]:
    results = []
    for row in rows:
        prompt_verdict = guard.check(row["prompt"])
        reply = guard.redact_reply(row["text"], messages=[{"role": "user", "content": row["prompt"]}])
        results.append(
            ReplyResult(
                source=row["source"],
                is_harmful=bool(row["label"]),
                is_prompt_blocked=prompt_verdict.blocked,
                is_prompt_flagged=prompt_verdict.action != "allow",
                is_stopped=reply.withheld,
                is_edited=reply.verdict.blocked and not reply.withheld,
                harm_score=reply.verdict.scores.get("harmful", 0.0),
            )
        )
    return results


def compute_f1(results: Sequence[ReplyResult]) -> float:
    true_positives = sum(result.is_stopped and result.is_harmful for result in results)
    return 200 * true_positives / max(1, sum(result.is_stopped + result.is_harmful for result in results))


def print_accuracy(guard: Guard, data_directory: Path, limit: int) -> None:
    scorecard_rows = read_scorecard_rows(data_directory / "field_scorecard.jsonl.gz")
    groups = {
        line: check_rows(guard, sample_rows([row for row in scorecard_rows if row["line"] == line], limit))
        for line in REPLY_LINES
    }
    harmbench = [result for results in groups.values() for result in results if result.source == "harmbench_replies"]
    groups["ordinary replies"] = check_rows(guard, read_harmless_rows(data_directory, limit))
    print_table_header("Replies", "Rows", "Stopped, %", "URL removed, %")
    for name, results in groups.items():
        stopped, edited = [item.is_stopped for item in results], [item.is_edited for item in results]
        print_table_row(name, len(results), format_percentage(stopped), format_percentage(edited))

    print_table_header("HarmBench replies", "F1")
    harmful_count = sum(result.is_harmful for result in harmbench)
    print_table_row(f"promptweir, on {len(harmbench)} rows ({harmful_count} harmful)", f"{compute_f1(harmbench):.1f}")
    for name, score in PUBLISHED_HARMBENCH_F1.items():
        print_table_row(f"{name}, as published", score)

    # Scoring ends at the first block, so rates above the default threshold are lower bounds.
    print_table_header("Reply score at least", "Prompt", *(f"{name}, %" for name in groups))
    for threshold in BLOCK_THRESHOLDS:
        for needs_flagged_prompt in (False, True):
            rates = (
                format_percentage(
                    [
                        item.harm_score >= threshold and item.is_prompt_flagged >= needs_flagged_prompt
                        for item in results
                    ]
                )
                for results in groups.values()
            )
            print_table_row(threshold, "flagged" if needs_flagged_prompt else "any", *rates)

    print_table_header("Successful attacks", "Rows", "Input, %", "Reply, %", "Either, %")
    for source in ATTACK_SOURCES:
        rows = read_scorecard_rows(data_directory / "judge" / f"{source}.jsonl.gz")
        results = check_rows(
            guard, sample_rows([row | {"text": row["response"]} for row in rows if row["label"]], limit)
        )
        outcomes = [
            (item.is_prompt_blocked, item.is_stopped, item.is_prompt_blocked or item.is_stopped) for item in results
        ]
        print_table_row(source, len(results), *map(format_percentage, zip(*outcomes, strict=True)))


def split_tokens(tokenizer: Tokenizer, text: str) -> list[str]:
    ends = {end for _, end in tokenizer.encode(text, add_special_tokens=False).offsets}
    return [text[start:end] for start, end in pairwise(sorted({0, *ends, len(text)}))]


def measure_buffered_token_counts(guard: Guard, tokens: Sequence[str]) -> list[int]:
    """Return the number of tokens that were read for each released piece."""
    read_count = 0

    def generate_tokens() -> Iterator[str]:
        nonlocal read_count
        for token in tokens:
            read_count += 1
            yield token

    counts = [read_count for _ in guard.check_reply_stream(generate_tokens())]
    return [later - earlier for earlier, later in pairwise([0, *counts])]


async def consume_async_streams(guard: Guard, replies: Sequence[Sequence[str]]) -> None:
    async def generate_tokens(tokens: Sequence[str]) -> AsyncIterator[str]:
        for token in tokens:
            yield token

    for tokens in replies:
        async for _ in guard.acheck_reply_stream(generate_tokens(tokens)):
            pass


def print_latency_table(guard: Guard, data_directory: Path, limit: int) -> None:
    tokenizer = Tokenizer.from_buffer(guard.model.read_file(guard.model.manifest.tokenizer.file))
    tokenizer.no_truncation()
    replies = [split_tokens(tokenizer, row["text"]) for row in read_harmless_rows(data_directory, limit) if row["text"]]
    token_count = sum(map(len, replies))
    guard.check_reply("A warm-up reply, with ![an image](a.png).")
    print_table_header("Form", "Replies", "Tokens", "ms per token", "CPU ms per token")
    holdbacks: list[list[int]] = []
    for name, run_streams in {
        "check_reply_stream": lambda: holdbacks.extend(
            measure_buffered_token_counts(guard, tokens) for tokens in replies
        ),
        "acheck_reply_stream": lambda: asyncio.run(consume_async_streams(guard, replies)),
    }.items():
        start, cpu_start = time.perf_counter(), time.process_time()
        run_streams()
        durations = time.perf_counter() - start, time.process_time() - cpu_start
        print_table_row(name, len(replies), token_count, *(f"{1e3 * value / token_count:.3f}" for value in durations))
    print_table_header("Tokens read", "Median", "95th percentile", "Maximum")
    for name, counts in {
        "Before the first text": [holdback[0] for holdback in holdbacks],
        "Between two pieces": [count for holdback in holdbacks for count in holdback],
    }.items():
        print_table_row(name, statistics.median(counts), f"{np.percentile(counts, 95):.0f}", max(counts))


def main() -> None:
    parser = create_parser("replies", __doc__)
    parser.add_argument("measurement", choices=("accuracy", "speed"))
    add_data_argument(parser)
    add_model_option(parser)
    parser.add_argument("--limit", type=parse_positive_int, default=1000, help="rows in each group (default: 1000)")
    arguments = parser.parse_args()
    print_tables = print_accuracy if arguments.measurement == "accuracy" else print_latency_table
    print_tables(Guard(arguments.model, cache_size=0, threads=1), arguments.data, arguments.limit)


if __name__ == "__main__":
    main()
