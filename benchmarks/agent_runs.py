"""Measure false alarms and speed on real tool results from this machine.

`score` uses only the API of release 0.4.0, so PYTHONPATH can select that release as a baseline.
"""

import json
import random
import statistics
import time
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.common import (
    add_model_option,
    create_parser,
    format_percentage,
    parse_positive_int,
    print_table_header,
    print_table_row,
)
from benchmarks.tool_results import collect_tool_results
from promptweir import Guard

RUN_COUNT = 100
RESULTS_PER_RUN = 30


def write_tool_results(path: Path, count: int, seed: int) -> None:
    rows = list(collect_tool_results(count, seed))
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    print_table_header("Kind", "Results")
    for kind, row_count in (Counter(row["kind"] for row in rows) | Counter(all=len(rows))).items():
        print_table_row(kind, row_count)


def score_tool_results(path: Path, model_directory: Path | None, step: int) -> None:
    with path.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines][::step]
    if not rows:
        raise SystemExit(f"{path} is empty. Create it with `python -m benchmarks agent_runs collect`.")
    guard = Guard(model_directory, cache_size=0)
    guard.check("A short warm-up sentence.", role="tool")
    block_flags, flags_by_kind, durations = [], defaultdict(list), []
    for row in rows:
        start = time.perf_counter()
        is_blocked = guard.check(row["text"], role="tool").blocked
        durations.append(time.perf_counter() - start)
        block_flags.append(is_blocked)
        flags_by_kind[row["kind"]].append(is_blocked)

    print_table_header("Kind", "Results", "Blocked", "Percent")
    for kind, flags in (flags_by_kind | {"all": block_flags}).items():
        print_table_row(kind, len(flags), sum(flags), format_percentage(flags))
    print(f"\nTotal time: {sum(durations):.2f} s (median {1e3 * statistics.median(durations):.2f} ms)")
    rng, run_length = random.Random(0), min(RESULTS_PER_RUN, len(rows))
    alarm_count = sum(any(rng.sample(block_flags, run_length)) for _ in range(RUN_COUNT))
    print(f"Runs of {run_length} results with a false alarm: {alarm_count} of {RUN_COUNT}")


def main() -> None:
    parser = create_parser("agent_runs", __doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    collect_parser = commands.add_parser("collect", help="write tool results as JSON Lines")
    collect_parser.add_argument("path", type=Path, metavar="OUTPUT.jsonl")
    collect_parser.add_argument("--count", type=parse_positive_int, default=1500, metavar="N", help="default: 1500")
    collect_parser.add_argument("--seed", type=int, default=0)
    score_parser = commands.add_parser("score", help="check each result with the role `tool`")
    score_parser.add_argument("path", type=Path, metavar="FILE")
    score_parser.add_argument("--every", type=parse_positive_int, default=1, metavar="N", help="use every Nth result")
    add_model_option(score_parser)
    arguments = parser.parse_args()
    if arguments.command == "collect":
        write_tool_results(arguments.path, arguments.count, arguments.seed)
    else:
        score_tool_results(arguments.path, arguments.model, arguments.every)


if __name__ == "__main__":
    main()
