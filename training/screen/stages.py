"""The stages of the recipe. Each reads and writes files in the work directory."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from promptweir.screen.models.tokenization import MultilingualTokenizer
from promptweir.screen.normalize import Lexicon, normalize_text
from training.common.corpus import read_corpus
from training.screen.config import RecipeConfig
from training.screen.data.epochs import generate_epoch
from training.screen.data.hard_example_mining import sample_hard_windows
from training.screen.data.sampling import TokenIds
from training.screen.data.windows import WindowSet
from training.screen.models.base_model import recover_encoder_weights, recover_ngram_weights
from training.screen.models.encoder import EncoderClassifier
from training.screen.models.ngrams import NgramClassifier
from training.screen.models.vocabulary import extend_vocabulary, quantize_rows
from training.screen.optimization import predict_logits, train_model

WORD_EMBEDDINGS = "embeddings.word_embeddings.weight"
MAX_PIECE_CODE = 15
"""The new pieces' embeddings are rounded to this many levels on each side of zero, so that the file compresses."""


class TextEncoder:
    """Converts text to token ids exactly as the screen does."""

    def __init__(self, work_directory: Path) -> None:
        self._tokenizer = MultilingualTokenizer((work_directory / "vocabulary.json").read_bytes())
        self._lexicon = Lexicon((work_directory / "words.txt").read_text().split())

    def __call__(self, text: str) -> TokenIds:
        variants = normalize_text(text, self._lexicon)
        return np.concatenate([self._tokenizer.tokenize_text(variant).ids for variant in variants], dtype=np.int32)


@dataclass(frozen=True)
class Recipe:
    data_directory: Path
    base_directory: Path
    work_directory: Path
    config: RecipeConfig

    def extend_base_model(self) -> None:
        """Add the multilingual pieces to the base model's vocabulary and to the tables of both stages."""
        token_ids = json.loads((self.base_directory / "tokenizer.json").read_bytes())["model"]["vocab"]
        words = Path(shutil.copy(self.base_directory / "words.txt", self.work_directory)).read_text().split()
        texts = [row.text[:300] for row in read_corpus(self.data_directory)[0] if row.lang not in ("en", "")]
        vocabulary = extend_vocabulary(
            sorted(token_ids, key=token_ids.get),
            words,
            self.config.alignment_model,
            texts,
            self.config.multilingual_piece_count,
        )
        (self.work_directory / "vocabulary.json").write_bytes(vocabulary.to_bytes())
        encoder, ngrams = recover_encoder_weights(self.base_directory), recover_ngram_weights(self.base_directory)
        table = vocabulary.extend_table(encoder[WORD_EMBEDDINGS])
        codes, scales = quantize_rows(table[len(token_ids) :], MAX_PIECE_CODE)
        encoder[WORD_EMBEDDINGS] = torch.cat([table[: len(token_ids)], codes * scales[:, None]])
        ngrams["table"] = vocabulary.extend_table(ngrams["table"])
        for name, weights in (("ngrams", ngrams), ("encoder", encoder)):
            tensors = {key: value.contiguous().clone() for key, value in weights.items()}
            save_file(tensors, self.work_directory / f"base_{name}.safetensors")

    def generate_windows(self) -> None:
        rows = read_corpus(self.data_directory)[0]
        window_sets = generate_epoch(rows, TextEncoder(self.work_directory), self.config.augmentation_counts)
        WindowSet.concatenate_sets([*window_sets.values()]).write_file(self.work_directory / "windows.safetensors")

    def train_ngrams(self) -> None:
        windows = WindowSet.read_file(self.work_directory / "windows.safetensors")
        train_model(self.load_ngrams(), windows, self.config.ngrams, self.work_directory / "ngrams.safetensors")

    def select_encoder_windows(self) -> None:
        """Run before `train_ngrams`: the base model's errors are the ones to correct."""
        windows = WindowSet.read_file(self.work_directory / "windows.safetensors")
        english_token_count = len(json.loads((self.work_directory / "vocabulary.json").read_bytes())["wordpiece"])
        logits = predict_logits(self.load_ngrams(), windows)
        selected = sample_hard_windows(windows, logits, english_token_count, self.config.encoder.max_tokens)
        selected.write_file(self.work_directory / "encoder_windows.safetensors")

    def train_encoder(self) -> None:
        windows = WindowSet.read_file(self.work_directory / "encoder_windows.safetensors")
        train_model(self.load_encoder(), windows, self.config.encoder, self.work_directory / "encoder.safetensors")

    def load_encoder(self) -> EncoderClassifier:
        """Return the trained encoder, or the base model's before training."""
        weights = load_file(self.work_directory / "base_encoder.safetensors")
        model = EncoderClassifier(weights, self.config.exit_layers, self.config.frozen_layer_count)
        return self._load_trained_weights(model, "encoder")

    def load_ngrams(self) -> NgramClassifier:
        word_embeddings = load_file(self.work_directory / "base_encoder.safetensors")[WORD_EMBEDDINGS]
        model = NgramClassifier(load_file(self.work_directory / "base_ngrams.safetensors"), word_embeddings)
        return self._load_trained_weights(model, "ngrams")

    def _load_trained_weights(self, model: torch.nn.Module, name: str) -> torch.nn.Module:
        if (path := self.work_directory / f"{name}.safetensors").exists():
            model.load_state_dict(load_file(path), strict=False)
        return model.eval()
