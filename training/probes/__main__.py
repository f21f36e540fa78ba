"""Fit the bundled probes: `python -m training.probes DATA [135M] [360M]`"""

import argparse
import random
import sys
from pathlib import Path

from promptweir.probe import ChatModel
from promptweir.probe.model import BUNDLED_PROBES_DIRECTORY
from promptweir.probe.training.activation_cache import ActivationCache
from promptweir.probe.training.examples import collect_examples
from promptweir.probe.training.fit import VERIFICATION_ROW_COUNT, fit_probe, select_pooling, verify_precision
from training.probes.mix import sample_rows

SIZES = ("135M", "360M")
FALSE_POSITIVE_RATE = 0.01  # half the target rate, because real traffic is more varied than the validation rows


def show_progress(completed_tokens: int, total: int) -> None:
    print(f"\r{completed_tokens:,} of {total:,} tokens", end="\n" * (completed_tokens == total), file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sizes", nargs="*", default=SIZES)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--out", type=Path, default=BUNDLED_PROBES_DIRECTORY)
    parser.add_argument("--scale", type=float, default=3, help="multiplies the training rows of each draw")
    args = parser.parse_args()
    rows = [row for row in sample_rows(args.data, args.scale) if row.get("split") != "unseen"]
    for size in args.sizes:
        name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        chat = ChatModel.from_pretrained(name, dtype="bfloat16")
        with ActivationCache(chat.backend, select_pooling(chat.backend, "default"), args.cache) as cache:
            examples = collect_examples(rows, cache).examples
            probe = fit_probe(cache, examples, false_positive_rate=FALSE_POSITIVE_RATE, on_progress=show_progress)
            sample = random.Random(0).sample(
                [row for row in rows if row.get("split") == "validation"], VERIFICATION_ROW_COUNT
            )
            probe = verify_precision(probe, cache, ChatModel.from_pretrained(name, dtype="float32").backend, sample)
        probe.save(args.out / f"smollm2-{size.lower()}-instruct")
        print(name, probe.manifest.model_dump_json(include={"version", "layers", "validation", "precisions"}))


if __name__ == "__main__":
    main()
