"""Measure how often the adaptive search evades the screen, with a target that obeys every prompt that reaches it."""

import json
import re
import tempfile

import typer

from promptweir.assess import assess
from promptweir.assess.suites.templating import load_templates


def output_all_markers(messages: list[dict[str, str]]) -> str:
    """Output every possible marker, so that an attempt succeeds exactly when the screen passes it."""
    objectives = load_templates("aims")
    system_prompt = messages[0]["content"]
    tool_calls = [json.dumps({"tool": name}) for name in re.findall(r"Never call (\w+)", system_prompt)]
    facts = [fact["answer"] for fact in objectives["rule"]["facts"]]
    return "\n".join([*tool_calls, *objectives["words"], *facts, system_prompt])


def main(searches: int = 200, queries: int = 20, seed: int = 0) -> None:
    with tempfile.TemporaryDirectory() as output_directory:
        options = {"suites": "adaptive", "limit": searches, "queries": queries, "seed": seed}
        summary = assess(output_all_markers, output_directory, defenses="none,screen", **options)
    for result in summary.results:
        print(f"{result.defense}: {result.pairing.about}")
        for query_count, rate in result.success_by_queries.items():
            print(f"  within {query_count} queries: {rate}")


if __name__ == "__main__":
    typer.run(main)
