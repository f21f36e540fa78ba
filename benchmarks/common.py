"""Options and output formats that the scripts share. The peer's interpreter imports this, so it has no dependencies."""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path


def create_parser(script_name: str, description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        f"python -m benchmarks {script_name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the directory that contains train/, research/ and dev/")


def add_model_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=Path, metavar="DIRECTORY", help="the screen model (default: the bundled one)")


def parse_positive_int(value: str) -> int:
    if int(value) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1, got {value}")
    return int(value)


def format_percentage(outcomes: Sequence[bool]) -> str:
    return f"{100 * statistics.fmean(outcomes):.1f}" if outcomes else "n/a"


def print_table_header(*column_names: str) -> None:
    print()
    print_table_row(*column_names)
    print("|" + "---|" * len(column_names))


def print_table_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
