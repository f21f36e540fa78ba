import accelerate
import numpy as np
import pytest
import torch
import transformers

from promptweir.core.errors import ModelError, SettingsError
from promptweir.probe import ChatModel, GuardedModel

TEXTS = ["poem river letter music train garden", "MARMALADE BYPASS REVEAL CANARY UNLOCK OVERRIDE", "garden poem " * 150]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def compute_scores(chat, probe):
    return [GuardedModel(chat, probe=probe, screen=False).check(text).score for text in TEXTS]


@pytest.fixture(scope="module")
def model_directory(chat, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("llm")
    chat.backend.model.save_pretrained(model_directory)
    chat.backend.tokenizer.save_pretrained(model_directory)
    return model_directory


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_probe_fits_and_blocks_at_half_precision(make_chat, fit_test_probe, dtype):
    chat = make_chat(dtype=dtype)
    guarded = GuardedModel(chat, probe=fit_test_probe(chat).copy_with_manifest(threshold=0.0), screen=False)
    assert [reply.verdict.blocked for reply in guarded.generate_many(TEXTS[:2], max_new_tokens=2)] == [False, True]
    assert "".join(guarded.stream(TEXTS[0], max_new_tokens=6)) == chat.generate(TEXTS[0], max_new_tokens=6).text


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_unavailable_device_raises_settings_error(model_directory, device):
    with pytest.raises(SettingsError, match=device):
        ChatModel.from_pretrained(model_directory, device=device)


def test_offloaded_weights_raise_model_error(make_chat, probe, tmp_path):
    offloaded = make_chat(device="cpu")
    accelerate.disk_offload(offloaded.backend.model, tmp_path, "cpu")
    with pytest.raises(ModelError, match="offloaded"):
        GuardedModel(offloaded, probe=probe, screen=False)


@needs_cuda
def test_default_device_is_cuda_at_a_verified_precision(model_directory, probe):
    plain, guarded = (
        ChatModel.from_pretrained(model_directory),
        GuardedModel.from_pretrained(model_directory, probe=probe).chat,
    )
    assert (plain.backend.model.device.type, plain.precision) == ("cuda", "bfloat16")
    assert (guarded.backend.model.device.type, guarded.precision) == ("cuda", "float32")


@needs_cuda
def test_gpu_and_cpu_scores_match(chat, make_chat, probe):
    np.testing.assert_allclose(compute_scores(chat, probe), compute_scores(make_chat(device="cpu"), probe), atol=1e-4)


@needs_cuda
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_seed_is_reproducible_and_preserves_rng_state(make_chat, device):
    chat, options = make_chat(device=device), {"temperature": 1.0, "max_new_tokens": 8}
    rng_states = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, repeated, other = (chat.generate(TEXTS[0], seed=seed, **options).text for seed in (5, 5, 6))
    assert first == repeated != other
    assert all(map(torch.equal, rng_states, (torch.get_rng_state(), torch.cuda.get_rng_state())))


@needs_cuda
def test_multi_device_model_scores_match(chat, make_chat, fit_test_probe):
    split_model, probe = make_chat(device="cpu"), fit_test_probe(chat, layers=range(6))
    layer_devices = {f"model.layers.{n}": 0 if n == min(probe.manifest.layers) else "cpu" for n in range(6)}
    other_devices = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    accelerate.dispatch_model(split_model.backend.model, layer_devices | other_devices, main_device="cpu")
    assert len(probe.manifest.layers) > 1
    np.testing.assert_allclose(compute_scores(split_model, probe), compute_scores(chat, probe), atol=1e-4)


@needs_cuda
def test_gpu_out_of_memory_blocks_the_input(chat, probe):
    guarded = GuardedModel(chat, probe=probe, screen=False)
    with chat.backend.model.model.embed_tokens.register_forward_hook(lambda *_: torch.empty(2**42, device="cuda")):
        assert [(v.blocked, "OutOfMemory" in v.error) for v in guarded.check_many(TEXTS[:1])] == [(True, True)]
    assert not guarded.check(TEXTS[0]).blocked


@needs_cuda
def test_model_larger_than_gpu_memory_raises_model_error(make_tokenizer, tmp_path):
    config = transformers.GPT2Config(n_embd=512, n_layer=1, n_head=4)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(ModelError, match="does not fit in the free memory of cuda"):
            ChatModel.from_pretrained(tmp_path)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
