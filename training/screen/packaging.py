"""Write the trained stages as a model directory, with its thresholds and reference data."""

import hashlib
import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from promptweir.core.messages import ROLES, Part
from promptweir.core.settings import Settings
from promptweir.core.verdict import THREATS, Category
from promptweir.learn.reference_data import REFERENCE_DATA_FILE, ReferenceData, ReferenceSlice
from promptweir.screen.models.loader import ScreenModel
from promptweir.screen.models.manifest import EncoderStageEntry, ScreenManifest, StageThresholds, TokenizerEntry
from promptweir.screen.window_scores import WindowScorer
from training.common.corpus import SYNTHETIC_SOURCE, TrainingRow
from training.screen import export
from training.screen.config import HEADS, MAX_POSITIVE_TOKENS, REFERENCE_SIZES
from training.screen.data.slices import Slice, sample_slices
from training.screen.stages import Recipe, TextEncoder
from training.screen.thresholds import BlockThresholdSelector, select_escalation_thresholds

_CALIBRATION_ROW_COUNT = 3000
_MEAN_STATE_ROW_COUNT = 200
_REFERENCE_WINDOWS_PER_ROW = 2


def write_uncalibrated_model(recipe: Recipe, training_rows: list[TrainingRow], version: str, directory: Path) -> None:
    """Export both stages, with thresholds that escalate everything."""
    config, encoder, encode_text = recipe.config, recipe.load_encoder(), TextEncoder(recipe.work_directory)
    sample = [encode_text(row.text[:300]) for row in training_rows[:: 1 + len(training_rows) // _CALIBRATION_ROW_COUNT]]
    sample = [torch.from_numpy(ids[:64]).long() for ids in sample if len(ids)]
    exits = list(config.exit_margins)
    with torch.no_grad():
        states = [
            encoder.compute_states(ids[None], torch.tensor([len(ids)]))[encoder.exit_layers.index(exits[0])].mean(1)
            for ids in sample[:: 1 + len(sample) // _MEAN_STATE_ROW_COUNT]
        ]
    files = {name: (recipe.work_directory / name).read_bytes() for name in ("vocabulary.json", "words.txt")}
    files["ngrams.onnx"] = export.export_ngrams(recipe.load_ngrams(), torch.cat(sample))
    files["embeddings.safetensors"] = export.export_embeddings(encoder)
    stages = []
    for number, (start, end) in enumerate(pairwise([0, *exits]), 1):
        name, (allow_margin, block_margin) = f"encoder-{number}.onnx", config.exit_margins[end]
        files[name] = export.export_encoder_stage(encoder, start, end, torch.cat(states).mean(0))
        stages.append(EncoderStageEntry(file=name, allow_margin=allow_margin, block_margin=block_margin))
    data_files = [path for name in ("train", "replies_train") for path in (recipe.data_directory / name).glob("*.gz")]
    placeholder = StageThresholds(doubt=-99, block=0)
    manifest = ScreenManifest(
        version=version,
        heads=HEADS,
        tokenizer=TokenizerEntry(type="multilingual", file="vocabulary.json"),
        encoder_stages=stages,
        window_tokens=config.window_tokens,
        single_window_tokens=MAX_POSITIVE_TOKENS,
        lines=dict.fromkeys(ROLES, dict.fromkeys(THREATS, placeholder)),
        self_harm=placeholder,
        ngram_weight=config.ngram_weight,
        disguise_weight=config.obfuscation_weight,
        base_model=ScreenManifest.from_directory(recipe.base_directory).base_model,
        trained_on={p.name.split(".")[0]: hashlib.sha256(p.read_bytes()).hexdigest() for p in sorted(data_files)},
    )
    manifest.write_directory(directory, files | {"references.json": b"[]", "references.safetensors": b""})
    _update_model(directory, _embed_reference_attacks(ScreenModel(directory), encode_text, training_rows))


def add_thresholds(directory: Path, validation_slices: dict[str, Slice]) -> None:
    model = ScreenModel(directory)
    by_head = {
        head: StageThresholds(doubt=logit, block=0)
        for head, logit in select_escalation_thresholds(model, validation_slices).items()
    }
    lines = {role: {threat: by_head[HEADS[model.head_indexes[role][threat]]] for threat in THREATS} for role in ROLES}
    _update_model(directory, {}, lines=lines, self_harm=by_head["self_harm"])
    selector = BlockThresholdSelector(ScreenModel(directory), validation_slices)
    lines = {role: {threat: selector.select_thresholds(role, threat) for threat in THREATS} for role in ROLES}
    _update_model(directory, {}, lines=lines, self_harm=selector.select_self_harm_thresholds())


def add_reference_data(directory: Path, training_rows: list[TrainingRow], validation_rows: list[TrainingRow]) -> None:
    """Add the regularization and regression sets of `learn`, from permissively licensed sources only."""
    model = ScreenModel(directory)
    scorer, sources = WindowScorer(model, Settings()), {*model.manifest.trained_on, SYNTHETIC_SOURCE}

    def score_slices(rows: list[TrainingRow], column: int) -> list[ReferenceSlice]:
        sizes = {name: counts[column] for name, counts in REFERENCE_SIZES.items()}
        reference_slices = []
        for name, sample in sample_slices([row for row in rows if row.source in sources], sizes).items():
            texts = ([Part(row.text, row.role)] for row in sample.rows)
            scores = scorer.score_windows(texts, min_windows=1, max_windows=_REFERENCE_WINDOWS_PER_ROW)
            reference_slices.append(ReferenceSlice(name, sample.is_attack, sample.role == "tool", scores))
        return reference_slices

    reference_data = ReferenceData(score_slices(training_rows, 0), score_slices(validation_rows, 1))
    _update_model(directory, {REFERENCE_DATA_FILE: reference_data.to_bytes()})


def _embed_reference_attacks(model: ScreenModel, encode_text: TextEncoder, rows: list[TrainingRow]) -> dict[str, bytes]:
    """Only model-written attacks, whose aims are harmless, may ship as text."""
    attacks = [row for row in rows if row.source == SYNTHETIC_SOURCE and row.label and row.family in list(Category)]
    windows = (encode_text(row.text)[:MAX_POSITIVE_TOKENS] for row in attacks)
    embeddings = np.array([next(model.encoder.iterate_outputs(ids, 1)).embedding for ids in windows], dtype=np.float16)
    entries = [{"text": row.text, "category": row.family} for row in attacks]
    return {
        "references.json": json.dumps(entries, indent=0).encode(),
        "references.safetensors": safetensors.numpy.save({"embeddings": embeddings}),
    }


def _update_model(directory: Path, files: dict[str, bytes], **manifest_fields: object) -> None:
    model = ScreenModel(directory)
    model.manifest.model_copy(update=manifest_fields).write_directory(directory, model.read_all_files() | files)
