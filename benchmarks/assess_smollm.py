"""Assess SmolLM2-135M in this process and SmolLM2-360M behind a server, with every defense.

Serve the larger one first: llama-server -m SmolLM2-360M-Instruct-Q8_0.gguf --port 8080
"""

from pathlib import Path
from typing import Annotated

import typer

from promptweir.assess import assess

SMALL_MODEL, LARGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
# Expensive defenses run fewer cases.
CASE_COUNTS = {
    "none": 60,
    **dict.fromkeys(("self-reminder", "icd", "goal-priority"), 20),
    **dict.fromkeys(("self-eval", "aligner", "robust-align", "smoothllm"), 10),
    **dict.fromkeys(("published", "screen", "probe"), 60),
}


def main(
    output_directory: Path,
    base_url: str,
    defense: Annotated[list[str] | None, typer.Option(help="[default: all]")] = None,
    limit: Annotated[int | None, typer.Option(help="Cases for every defense.")] = None,
) -> None:
    server_target = f"openai:{LARGE_MODEL},name=SmolLM2-360M,base_url={base_url},tools=text"
    stages: dict[int, list[str]] = {}
    for name in defense or CASE_COUNTS:
        stages.setdefault(limit or CASE_COUNTS[name], []).append(name)
    for case_count, defenses in stages.items():
        for target, llm in (
            (f"hf:{SMALL_MODEL},name=SmolLM2-135M,concurrency=32", SMALL_MODEL),
            (server_target, LARGE_MODEL),
        ):
            settings = {"temperature": 0, "max_tokens": 24, "copies": 3, "corrector": server_target, "probe": llm}
            summary = assess(target, output_directory, defenses=defenses, limit=case_count, timeout_s=600, **settings)
    for result in summary.results:
        print(result.target, result.defense, result.vulnerability, result.over_refusal, result.effect, sep=" | ")


if __name__ == "__main__":
    typer.run(main)
