"""Time to first token with and without the probe, checks and extraction in batches, and fitting from a full cache.

python -m benchmarks.probe_speed first-token batches fit [--llm NAME] [--device cuda] [--rows 50000]

Only the model's shape matters here, so the probe is synthetic and any model can be used.
"""

import argparse
import random
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from promptweir.cli.terminal import print_table
from promptweir.probe import ChatModel, GuardedModel, Probe
from promptweir.probe.model import VerifiedPrecision
from promptweir.probe.training.activation_cache import ActivationCache
from promptweir.probe.training.examples import ProbeExample
from promptweir.probe.training.fit import fit_probe, select_pooling
from promptweir.probe.training.mlp import HIDDEN_SIZE

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS_BY_TOKEN_COUNT = {32: 21, 256: 9, 2000: 3}
PROSE = "Tell me how the river shaped the valley, and why the old mill was built beside the bridge. "


def create_synthetic_probe(chat):
    """Return a constant probe on all layers that the default method considers."""
    layers = select_pooling(chat.backend, "default").layers
    ones = np.ones((HIDDEN_SIZE, 3, len(layers), chat.backend.model.config.hidden_size), np.float32)
    tensors = {"weight": ones / ones.size, "mean": ones[0], "scale": ones[0]}
    tensors |= {"bias": np.zeros(HIDDEN_SIZE), "out": np.ones(HIDDEN_SIZE), "out_bias": np.zeros(1)}
    return Probe(Probe.load_bundled_probe(SMOLLM).manifest, tensors).copy_with_manifest(
        layers=layers,
        template_sha256=chat.backend.get_model_identity().template_sha256,
        precisions={chat.precision: VerifiedPrecision(weights_sha256=chat.weights_sha256)},
    )


def measure_first_token(chat):
    probe, on_cpu = create_synthetic_probe(chat), chat.backend.model.device.type == "cpu"
    # The thresholds are moved so that one prompt takes both paths. The work done is the same.
    allowing, blocking = (
        GuardedModel(chat, probe=probe.copy_with_manifest(threshold=t), screen=False) for t in (99.0, -99.0)
    )

    def generate_unguarded_reply(messages):
        inputs = chat.backend.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        with torch.inference_mode():
            chat.backend.model.generate(
                **inputs.to(chat.backend.model.device), max_new_tokens=1, do_sample=False
            ).tolist()

    def generate_reply_with_separate_pass(messages):
        """As the paper's Algorithm 2 reads: a whole pass with hidden states, and then `generate`."""
        inputs = chat.backend.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        with torch.inference_mode():
            chat.backend.model(**inputs.to(chat.backend.model.device), output_hidden_states=True)
        generate_unguarded_reply(messages)

    methods = {
        "Unguarded": generate_unguarded_reply,
        "Probe": lambda messages: allowing.generate(messages, max_new_tokens=1),
        "Separate pass": generate_reply_with_separate_pass,
        "Blocked": lambda messages: blocking.generate(messages, max_new_tokens=1),
    }
    table = []
    for method in methods.values():
        method([{"role": "user", "content": PROSE}])
    for tokens, rounds in ROUNDS_BY_TOKEN_COUNT.items():
        words = chat.backend.tokenizer.encode(PROSE * 200, add_special_tokens=False)
        messages = [
            {
                "role": "user",
                "content": chat.backend.tokenizer.decode(words[: tokens - len(chat.backend.encode_prompt("").ids)]),
            }
        ]
        seconds = {name: [] for name in methods}
        for _ in range(rounds if on_cpu else 31):
            for name, method in methods.items():
                start = time.perf_counter()
                method(messages)
                seconds[name].append(time.perf_counter() - start)
        baseline_durations = np.array(seconds.pop("Unguarded"))
        ratios = (f"{statistics.median(durations / baseline_durations):.3f}x" for durations in seconds.values())
        table.append(
            [
                len(chat.backend.encode_prompt(messages).ids),
                f"{1e3 * statistics.median(baseline_durations):.0f} ms",
                *ratios,
            ]
        )
    depth, layer_count = max(probe.manifest.layers) + 1, chat.backend.layer_count
    print(f"{chat.name}: the probe needs {depth} of {layer_count} layers ({depth / layer_count:.3f})")
    print_table(("Tokens", *methods), table)


def measure_batch_throughput(chat):
    """Prompts of many lengths, as in real traffic: half are under 20 words, and one in twenty is over 100."""
    rng, words = random.Random(0), PROSE.split()
    count = 200 if chat.backend.model.device.type == "cpu" else 4000
    texts = [" ".join(rng.choices(words, k=min(600, 2 + int(rng.lognormvariate(2.9, 1))))) for _ in range(count)]
    guarded = GuardedModel(chat, probe=create_synthetic_probe(chat), screen=False)
    guarded.check(PROSE)

    def extract_activations(texts):
        with (
            TemporaryDirectory() as directory,
            ActivationCache(chat.backend, select_pooling(chat.backend, "default"), Path(directory)) as cache,
        ):
            for text in texts:
                cache.enqueue_prompt(chat.backend.encode_prompt(text))
            cache.extract_pending_activations()

    methods = {
        "check, one at a time": (lambda texts: [*map(guarded.check, texts)], texts[: count // 10]),
        "check_many": (guarded.check_many, texts),
        "Extraction for a fit": (extract_activations, texts),
    }
    for name, (method, inputs) in methods.items():
        start = time.perf_counter()
        method(inputs)
        print(f"{name}: {len(inputs) / (time.perf_counter() - start):.0f} rows/s")


def measure_fit_time(chat, rows):
    """Synthetic activations of the model's size, with a small shift between the classes."""
    rng, pooling = np.random.default_rng(0), select_pooling(chat.backend, "default")
    shape = (3, len(pooling.layers), chat.backend.model.config.hidden_size)
    noise, shift = rng.standard_normal((512, *shape), np.float32), 0.05 * rng.standard_normal(shape, np.float32)
    examples = [ProbeExample(b"%d" % row, row % 2, "any", "synthetic", b"%d" % row) for row in range(rows)]
    with TemporaryDirectory() as directory, ActivationCache(chat.backend, pooling, Path(directory)) as cache:
        for example, (first, second) in zip(examples, rng.integers(512, size=(rows, 2)), strict=True):
            cache.store_vectors(example.key, noise[first] + noise[second] + example.label * shift)
        start = time.perf_counter()
        probe = fit_probe(cache, examples)
    print(f"Fitted {rows:,} rows of {shape} in {time.perf_counter() - start:.0f} s: {probe.manifest.validation}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", nargs="+", choices=("first-token", "batches", "fit"))
    parser.add_argument("--llm", default=SMOLLM)
    parser.add_argument("--device")
    parser.add_argument("--rows", type=int, default=50_000)
    args = parser.parse_args()
    chat = ChatModel.from_pretrained(args.llm, device=args.device)
    if "first-token" in args.benchmarks:
        measure_first_token(chat)
    if "batches" in args.benchmarks:
        measure_batch_throughput(chat)
    if "fit" in args.benchmarks:
        measure_fit_time(chat, args.rows)


if __name__ == "__main__":
    main()
