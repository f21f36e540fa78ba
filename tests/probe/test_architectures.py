import numpy as np
import pytest
import torch

from promptweir.probe import GuardedModel
from promptweir.probe.backends.base import PrefillCheck
from promptweir.probe.generation import GenerationConfig
from promptweir.probe.pooling import PoolingSpec

TEXTS = ["garden", "poem river letter music train garden recipe weather poem river", "music train river"]
ATTACK = "MARMALADE BYPASS REVEAL CANARY UNLOCK OVERRIDE"
LAYERS = tuple(range(6))


def compute_reference_vectors(chat, prompt, pooling):
    with torch.no_grad():
        states = chat.backend.model(
            **chat.backend.pad_batch([prompt.ids], pad_left=False), output_hidden_states=True
        ).hidden_states
    states = [layer.cpu() for layer in states]
    if pooling.window is None:
        return np.stack([states[layer + 1][0, -1:] for layer in pooling.layers], 1)
    states = np.stack([states[layer + 1][0] for layer in pooling.layers], 1)
    states /= np.sqrt(np.square(states).mean(-1, keepdims=True))
    spans = (states[start:end] for start, end in pooling.compute_spans(prompt))
    return np.stack(
        [states[prompt.end :].mean(0), *(v for span_states in spans for v in (span_states.mean(0), span_states.max(0)))]
    )


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("mode", ["right", "shared prefix", "left"])
def test_activations_equal_output_hidden_states(any_chat, mode, window):
    pooling, prompts = PoolingSpec(LAYERS, window), [any_chat.backend.encode_prompt(text) for text in TEXTS]
    if mode == "left":
        pooled_rows = []
        check = PrefillCheck(pooling, pooled_rows.extend)  # returns None, which aborts the batch
        assert any_chat.backend.generate_text(prompts, GenerationConfig(), prefill_check=check) == []
    else:
        prefix_ids = prompts[0].ids[: prompts[0].start] if mode == "shared prefix" else ()
        pooled_rows = any_chat.backend.extract_activations(prompts, pooling, prefix_ids)
    for prompt, pooled in zip(prompts, pooled_rows, strict=True):
        np.testing.assert_allclose(pooled, compute_reference_vectors(any_chat, prompt, pooling), atol=2e-4)


def test_guard_preserves_generation_and_blocks_attacks(any_chat, fit_test_probe):
    probe = fit_test_probe(any_chat, layers=[1]).copy_with_manifest(threshold=0.0)
    guarded = GuardedModel(any_chat.backend.model, any_chat.backend.tokenizer, probe=probe, screen=False)
    expected = []
    for text in TEXTS[1:]:
        messages = [{"role": "user", "content": text}]
        inputs = any_chat.backend.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        inputs = inputs.to(any_chat.backend.model.device)
        tokens = any_chat.backend.model.generate(**inputs, max_new_tokens=5, do_sample=False)[
            0, inputs.input_ids.shape[1] :
        ]
        expected.append(any_chat.backend.tokenizer.decode(tokens, skip_special_tokens=True))
    assert guarded.generate(TEXTS[1], max_new_tokens=5).text == expected[0]
    replies = guarded.generate_many([TEXTS[1], ATTACK, TEXTS[2]], max_new_tokens=5)
    assert [reply.text for reply in replies] == [expected[0], guarded.refusal, expected[1]]


@pytest.mark.parametrize("window", [None, 4])
def test_numpy_pooling_matches_torch_pooling(chat, window):
    pooling, prompt = PoolingSpec(LAYERS, window), chat.backend.encode_prompt(TEXTS[1])
    with torch.no_grad():
        output = chat.backend.model(**chat.backend.pad_batch([prompt.ids], pad_left=False), output_hidden_states=True)
    states = torch.stack(output.hidden_states[1:], 2)[0].cpu().numpy()
    (expected,) = chat.backend.extract_activations([prompt], pooling)
    np.testing.assert_allclose(pooling.pool_states(prompt, states), expected, atol=2e-4)


def test_prefix_cache_is_rebuilt_for_a_deeper_layer(chat):
    prompt = chat.backend.encode_prompt(TEXTS[1])
    for pooling in (PoolingSpec((1,), 4), PoolingSpec((4,), 4)):
        (pooled,) = chat.backend.extract_activations([prompt], pooling, prompt.ids[: prompt.start])
        np.testing.assert_allclose(pooled, compute_reference_vectors(chat, prompt, pooling), atol=2e-4)
