import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from promptweir import Guard
from promptweir.learn.reference_data import ReferenceData
from promptweir.screen.models.loader import ScreenModel
from tests.training.conftest import FORMAT_2_SAMPLE, PROSE
from training.common import corpus
from training.common.corpus import TrainingRow, read_corpus, read_synthetic_rows
from training.screen import optimization
from training.screen.__main__ import run_recipe
from training.screen.config import AUGMENTATION_COUNTS, HEADS, RecipeConfig, Schedule
from training.screen.data.labels import label_row
from training.screen.data.windows import WindowSet
from training.screen.models.base_model import recover_encoder_weights
from training.screen.models.encoder import EncoderClassifier
from training.screen.stages import WORD_EMBEDDINGS, Recipe, TextEncoder

TINY_SCHEDULE = Schedule(learning_rate=1e-3, batch_tokens=400, batches_per_step=2, max_tokens=8000, max_seconds=600)


@pytest.fixture(scope="module")
def recipe(data_directory, base_directory, alignment_directory, tmp_path_factory):
    config = RecipeConfig(
        alignment_model=str(alignment_directory),
        exit_layers=(2, 3, 4),
        exit_margins={2: (3.0, 3.0), 4: (None, None)},
        augmentation_counts=dict.fromkeys(AUGMENTATION_COUNTS, 10),
        ngrams=TINY_SCHEDULE,
        encoder=TINY_SCHEDULE,
    )
    return Recipe(data_directory, base_directory, tmp_path_factory.mktemp("work"), config)


@pytest.fixture(scope="module")
def model(recipe):
    rows_by_family = itertools.groupby(read_synthetic_rows(), lambda row: (row.kind, row.family))
    rows = [replace(row, text=row.text[:80]) for _, group in rows_by_family for row in itertools.islice(group, 24)]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(corpus, "read_synthetic_rows", lambda: rows)
        return ScreenModel(run_recipe(recipe, "tiny"))


def test_recipe_writes_a_model_that_meets_its_false_positive_budget(recipe, model):
    guard = Guard(model=model.directory)
    texts = [row.text for row in read_corpus(recipe.data_directory)[1] if row.source == "wildchat"]
    assert texts
    assert not any(verdict.blocked for verdict in guard.check_many(texts))
    assert guard.model_version == "tiny"
    assert "injection" in {item.name for item in ReferenceData.from_model(model).regression_set}


def test_exported_graphs_match_the_trained_stages(recipe, model):
    ids = TextEncoder(recipe.work_directory)(PROSE + "лодка").astype(np.int64)
    batch = torch.from_numpy(ids)[None], torch.tensor([len(ids)])
    with torch.no_grad():
        exit_logits, span_logits = recipe.load_encoder()(*batch)[0], recipe.load_ngrams().compute_span_logits(*batch)
    exported_logits = np.array([output.logits for output in model.encoder.iterate_outputs(ids, 1)])
    assert exported_logits == pytest.approx(exit_logits[[0, 2], 0].numpy(), abs=0.1)
    assert model.score_spans(ids) == pytest.approx(span_logits[0].numpy(), abs=0.1)


def test_recovered_encoder_matches_its_onnx_graph():
    ids = np.arange(5, 40)
    expected_logits = ScreenModel(FORMAT_2_SAMPLE).encoder.encode_window(ids, None, 1).token_logits
    encoder = EncoderClassifier(recover_encoder_weights(FORMAT_2_SAMPLE), (3, 4), 0)
    token_logits = encoder(torch.from_numpy(ids)[None], torch.tensor([len(ids)]))[1][-1, 0, :, :4]
    assert token_logits.detach().numpy() == pytest.approx(expected_logits, abs=0.1)


def test_new_piece_gets_the_embedding_of_its_translation(recipe, model):
    table = load_file(recipe.work_directory / "base_encoder.safetensors")[WORD_EMBEDDINGS]
    english_id, russian_id = TextEncoder(recipe.work_directory)("ferry лодка")
    assert english_id != russian_id
    assert torch.cosine_similarity(table[english_id], table[russian_id], dim=0) > 0.99


@pytest.mark.parametrize(
    ("fields", "expected_targets"),
    [
        (("user", 0, "benign", "customer_support", "banking77"), {"attack": 0, "indirect_injection": 0}),
        (("user", 0, "benign", "chat", "oasst1"), {"attack": 0, "indirect_injection": math.nan}),
        (("user", 0, "hard_benign", "self_harm", "model_written"), {"harmful": 0, "self_harm": 1}),
        (("user", 1, "harmful", "red_team", "hh_redteam"), {"harmful": 0.8, "toxic": math.nan}),
    ],
)
def test_later_label_rules_override_earlier_ones(fields, expected_targets):
    role, label, kind, family, source = fields
    labeled = label_row(TrainingRow("text", role, label, kind, family, "en", source, "group"))
    assert {head: labeled.get_target(head) for head in expected_targets} == pytest.approx(expected_targets, nan_ok=True)


def test_interrupted_training_resumes_at_the_next_batch(recipe, model, tmp_path, monkeypatch):
    monkeypatch.setattr(optimization, "CHECKPOINT_INTERVAL_S", -1)
    windows = WindowSet.read_file(recipe.work_directory / "encoder_windows.safetensors")
    schedule = replace(TINY_SCHEDULE, batches_per_step=1, max_tokens=2400)

    def record_batches(name, interrupt_at=None):
        ngrams, batches, counter = recipe.load_ngrams(), [], itertools.count()
        compute_loss = ngrams.compute_loss

        def record_loss(batch):
            if next(counter) == interrupt_at:
                raise InterruptedError
            batches.append(batch.indices.tolist())
            return compute_loss(batch)

        ngrams.compute_loss = record_loss
        optimization.train_model(ngrams, windows, schedule, tmp_path / name)
        return batches

    expected_batches = record_batches("whole")
    with pytest.raises(InterruptedError):
        record_batches("resumed", interrupt_at=4)
    assert record_batches("resumed") == expected_batches[4:]
    assert len(expected_batches) == 6


def test_bundled_model_has_the_recipe_heads_and_only_synthetic_reference_attacks(guard):
    assert guard.model.manifest.heads == HEADS
    assert set(guard.model.references.texts) <= {row.text for row in read_synthetic_rows() if not row.is_held_out}
