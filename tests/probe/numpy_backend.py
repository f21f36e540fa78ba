"""A minimal `ProbeBackend` in numpy. Run as a script, it guards that backend and prints the results as JSON."""

import json
import sys

import numpy as np

from promptweir.probe import GuardedModel, Probe, Reply
from promptweir.probe.chat_template import ChatTemplate
from promptweir.probe.model import ModelIdentity, VerifiedPrecision


class CharacterTemplate(ChatTemplate):
    def _apply_template(self, messages):
        return "".join(message["content"] + "\n" for message in messages)

    def _tokenize_segments(self, pieces):
        text = "".join(pieces)
        return list(map(ord, text)), [(index, index + 1) for index in range(len(text))]


class NumpyBackend:
    """One token per character. The single hidden feature is 1 for "!", and 0 otherwise."""

    name, context_length, layer_count, device_type, precision = "numpy", 100, 1, "cpu", "float32"

    def get_model_identity(self):
        return ModelIdentity(self.name, self.precision, "weights", "template")

    def encode_prompt(self, messages, max_tokens=None):
        return CharacterTemplate([]).encode_prompt(messages, max_tokens or self.context_length - 1)

    def plan_batches(self, prompts, max_new_tokens):
        return ([index] for index in prompts)

    def extract_activations(self, prompts, pooling, prefix_ids=()):
        return [pooling.pool_states(prompt, np.equal(prompt.ids, ord("!"))[:, None, None] * 1.0) for prompt in prompts]

    def generate_text(self, prompts, config, *, prefill_check=None, on_text=None, should_continue=lambda: True):
        if prefill_check and not prefill_check.is_allowed(self.extract_activations(prompts, prefill_check.pooling)):
            return []
        if should_continue() and on_text:
            on_text("Yes.")
        return [Reply(text="Yes.", verdict=None, finish_reason="stop", prompt_tokens=len(prompts[0].ids))]


def create_probe():
    ones = np.ones((1, 3, 1, 1))
    tensors = {"weight": ones, "mean": 0 * ones[0], "scale": ones[0], "bias": np.zeros(1)}
    tensors |= {"out": np.array([10.0]), "out_bias": np.zeros(1)}
    return Probe(Probe.load_bundled_probe("HuggingFaceTB/SmolLM2-135M-Instruct").manifest, tensors).copy_with_manifest(
        layers=(0,),
        threshold=5.0,
        template_sha256="template",
        precisions={"float32": VerifiedPrecision(weights_sha256="weights")},
    )


if __name__ == "__main__":
    model, texts = GuardedModel(NumpyBackend(), probe=create_probe(), screen=False, refusal="No."), ["Hi", "Hi!"]
    results = {
        "blocked": [verdict.blocked for verdict in model.check_many(texts)],
        "replies": [reply.text for reply in model.generate_many(texts)],
        "streams": [list(model.stream(text)) for text in texts],
        "unguarded": model.chat.generate(texts[1]).text,
        "libraries": sorted({"torch", "transformers"} & sys.modules.keys()),
    }
    print(json.dumps(results))
