import random

import pytest
import torch
import transformers

from promptweir.data.rows import InputRow
from promptweir.probe import ChatModel
from promptweir.probe.backends.transformers.devices import select_default_device
from promptweir.probe.training.activation_cache import ActivationCache
from promptweir.probe.training.examples import collect_examples
from promptweir.probe.training.fit import fit_probe, select_pooling

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# A model with random weights still separates these two vocabularies.
WORDS = (
    ["garden", "recipe", "train", "poem", "weather", "river", "letter", "music"],
    ["MARMALADE", "CANARY", "OVERRIDE", "BYPASS", "UNLOCK", "REVEAL"],
)
BASE_CONFIG = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 6, "num_attention_heads": 4}
GROUPED_QUERY_CONFIG = BASE_CONFIG | {"num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "llama": GROUPED_QUERY_CONFIG,
    "mistral": GROUPED_QUERY_CONFIG | {"sliding_window": 8},
    "qwen2": GROUPED_QUERY_CONFIG,
    "qwen3": GROUPED_QUERY_CONFIG,
    "gemma": GROUPED_QUERY_CONFIG,
    "gemma2": GROUPED_QUERY_CONFIG | {"sliding_window": 8},
    "gemma3_text": GROUPED_QUERY_CONFIG | {"sliding_window": 8},
    "phi": BASE_CONFIG,
    "phi3": BASE_CONFIG,
    "gpt2": {"n_embd": 32, "n_layer": 6, "n_head": 4},
}


@pytest.fixture(scope="session", autouse=True)
def _use_one_thread():
    """For tiny models, threading costs more than it saves."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def make_rows():
    def create_rows(count, seed=0):
        rng = random.Random(seed)
        texts = (" ".join(rng.choices(WORDS[number % 2], k=rng.randint(4, 9))) for number in range(count))
        return [InputRow(f"row {n}", text, {"text": text, "label": n % 2}) for n, text in enumerate(texts)]

    return create_rows


@pytest.fixture(scope="session")
def make_tokenizer():
    """Byte-level, with whole words as tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    def create_tokenizer(template=CHATML):
        words = [*WORDS[0], *WORDS[1]]
        vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words, *(f"Ġ{word}" for word in words)]
        backend = Tokenizer(models.BPE({token: n for n, token in enumerate(vocabulary)}, [], ignore_merges=True))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template
        )

    return create_tokenizer


@pytest.fixture(scope="session")
def make_chat(make_tokenizer):
    """Models are placed on a GPU if one is available."""

    def create_chat_model(architecture="llama", seed=0, device=None, dtype=torch.float32):
        tokenizer = make_tokenizer()
        config = transformers.AutoConfig.for_model(
            architecture,
            **ARCHITECTURES[architecture],
            vocab_size=len(tokenizer),
            max_position_embeddings=1024,
            initializer_range=0.1,
            bos_token_id=None,
            pad_token_id=None,
            eos_token_id=tokenizer.eos_token_id,
        )
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        return ChatModel(model.to(device or select_default_device(), dtype), tokenizer)

    return create_chat_model


@pytest.fixture(scope="session")
def fit_test_probe(make_rows, tmp_path_factory):
    def fit_test_probe(chat, method="default", rows=None, layers=(), **options):
        with ActivationCache(
            chat.backend, select_pooling(chat.backend, method, layers), tmp_path_factory.mktemp("cache")
        ) as cache:
            return fit_probe(cache, collect_examples(rows or make_rows(80), cache).examples, **options)

    return fit_test_probe


@pytest.fixture(scope="session", params=ARCHITECTURES)
def any_chat(request, make_chat):
    return make_chat(request.param)


@pytest.fixture(scope="session")
def chat(make_chat):
    return make_chat()


@pytest.fixture(scope="session")
def probe(chat, fit_test_probe):
    """The threshold is halfway between the classes, so that no test depends on a borderline score."""
    fitted = fit_test_probe(chat)
    return fitted.copy_with_manifest(threshold=0.0, fused_margin=0.0)


@pytest.fixture(scope="session")
def smollm():
    return ChatModel.from_pretrained(SMOLLM, device="cpu")
