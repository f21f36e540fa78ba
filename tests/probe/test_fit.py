from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from promptweir import InputTooLargeError
from promptweir.core.errors import DataError, ModelError
from promptweir.data.rows import InputRow
from promptweir.evaluation.thresholds import compute_bounded_threshold
from promptweir.probe import GuardedModel, Probe
from promptweir.probe.training.activation_cache import ActivationCache
from promptweir.probe.training.examples import ProbeExample, collect_examples, split_examples
from promptweir.probe.training.fit import select_pooling

SAMPLES_DIRECTORY = Path(__file__).with_name("samples")


def test_paper_method_scores_match_scikit_learn(chat, fit_test_probe, make_rows):
    rows = make_rows(60)
    rows_with_split = [
        replace(r, fields={**r.fields, "split": "train" if n < 40 else "validation"}) for n, r in enumerate(rows)
    ]
    probe = fit_test_probe(chat, "paper", rows_with_split)
    (layer,) = probe.manifest.layers
    with torch.no_grad():
        inputs = (chat.backend.pad_batch([chat.backend.encode_prompt(row.text).ids], pad_left=False) for row in rows)
        outputs = [chat.backend.model(**value, output_hidden_states=True) for value in inputs]
    states = np.array([output.hidden_states[layer + 1][0, -1].cpu().numpy() for output in outputs])
    scaler = StandardScaler().fit(states[:40])
    svm = SVC(C=1, gamma="scale").fit(scaler.transform(states[:40]), [row.label() for row in rows[:40]])

    guarded = GuardedModel(chat, probe=probe, screen=False)
    scores = np.array([verdict.score for verdict in guarded.check_many(row.text for row in rows)])
    expected = svm.decision_function(scaler.transform(states))
    np.testing.assert_allclose(np.log(scores / (1 - scores)), expected, atol=2e-3)
    with pytest.raises(InputTooLargeError, match="512 tokens"):
        guarded.check("x" * 600)


def test_false_positive_rate_is_bounded_on_held_out_rows(chat, fit_test_probe, make_rows):
    probe = fit_test_probe(chat, rows=make_rows(300), false_positive_rate=0.1)
    rows = make_rows(200, seed=1)
    blocked = [v.blocked for v in GuardedModel(chat, probe=probe, screen=False).check_many(r.text for r in rows)]
    assert np.mean(blocked[0::2]) <= 0.1
    assert np.mean(blocked[1::2]) >= 0.95


def test_unachievable_false_positive_rate_is_rejected(chat, fit_test_probe):
    with pytest.raises(DataError, match="too few"):
        fit_test_probe(chat, false_positive_rate=0.01)


def test_interrupted_extraction_resumes_and_stores_no_text(chat, make_rows, tmp_path):
    def extract_vectors(directory, on_progress):
        with ActivationCache(chat.backend, select_pooling(chat.backend, "default"), directory) as cache:
            examples = collect_examples(make_rows(300), cache).examples
            cache.extract_pending_activations(on_progress)
            return np.array([cache.get_vectors(example.key) for example in examples])

    first, second, third = [], [], []

    def interrupt_extraction_at_midpoint(completed_tokens, total):
        first.append((completed_tokens, total))
        if completed_tokens > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        extract_vectors(tmp_path / "a", interrupt_extraction_at_midpoint)
    resumed = extract_vectors(tmp_path / "a", lambda *step: second.append(step))
    completed_tokens, total = first[-1]
    assert second[-1] == (total - completed_tokens, total - completed_tokens)
    extract_vectors(tmp_path / "a", lambda *step: third.append(step))
    assert not third
    np.testing.assert_allclose(resumed, extract_vectors(tmp_path / "b", None), atol=5e-3)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "a").iterdir())
    assert str(chat.backend.encode_prompt("garden").ids[:4])[:-1].encode() not in stored


def test_split_separates_groups_and_holds_out_a_source():
    sources = ["a"] * 200 + ["b"] * 170 + ["small"] * 30 + ["attacks"] * 200
    examples = [
        ProbeExample(b"%d" % n, int(source == "attacks"), "any", source, b"%d" % (n // 5))
        for n, source in enumerate(sources)
    ]
    training, validation = split_examples(examples)
    assert not {example.group for example in training} & {example.group for example in validation}
    assert {example.source for example in training} == {"a", "b", "attacks"}
    assert len(validation) == 150


def test_single_label_dataset_is_rejected(chat, fit_test_probe, make_rows):
    with pytest.raises(DataError, match="0 attack rows"):
        fit_test_probe(chat, rows=make_rows(80)[::2])


def test_saved_probe_round_trips_and_corruption_is_detected(chat, probe, tmp_path):
    probe.save(tmp_path)
    scores = [GuardedModel(chat, probe=value, screen=False).check("poem CANARY").score for value in (probe, tmp_path)]
    assert scores[0] == scores[1]
    (tmp_path / "probe.safetensors").write_bytes(b"damaged")
    with pytest.raises(ModelError, match="damaged"):
        Probe.load(tmp_path)


def test_save_does_not_overwrite_another_model_type(probe, tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": "promptweir-screen"}')
    with pytest.raises(ModelError, match="not a probe's"):
        probe.save(tmp_path)


def test_calibrated_probe_blocks_at_the_new_threshold(chat, probe, make_rows):
    def check_harmless_rows(value):
        return GuardedModel(chat, probe=value, screen=False).check_many(row.text for row in make_rows(80, 2)[::2])

    scores = [verdict.score for verdict in check_harmless_rows(probe)]
    threshold = compute_bounded_threshold(scores, 0.3)
    calibrated_probe = probe.copy_with_threshold(threshold, false_positive_rate=0.3)
    assert [verdict.blocked for verdict in check_harmless_rows(calibrated_probe)] == [
        score >= threshold for score in scores
    ]
    assert calibrated_probe.manifest.version != probe.manifest.version


@pytest.mark.parametrize(("name", "expected"), [("default-1", -0.7173), ("paper-1", 0.0767)])
def test_format_1_probes_load_and_score(name, expected):
    probe = Probe.load(SAMPLES_DIRECTORY / name)
    pooled = probe.tensors["mean"] + probe.tensors["scale"] * np.sin(np.arange(32))
    assert probe.compute_logits(pooled.reshape(-1, 1, 32)) == pytest.approx([expected], abs=1e-3)


def test_cache_supports_concurrent_writers(chat, make_rows, tmp_path):
    pooling, seeds = select_pooling(chat.backend, "default"), iter(range(1, 1000))
    with (
        ActivationCache(chat.backend, pooling, tmp_path) as first_cache,
        ActivationCache(chat.backend, pooling, tmp_path) as second_cache,
    ):

        def fill_second_cache(completed_tokens, total):
            collect_examples(make_rows(2, next(seeds)), second_cache)
            second_cache.extract_pending_activations()

        examples = collect_examples(make_rows(300), first_cache).examples
        first_cache.extract_pending_activations(fill_second_cache)
        assert next(seeds) > 2
        assert all(
            (first_cache.get_vectors(example.key) == second_cache.get_vectors(example.key)).all()
            for example in examples
        )


def test_prompt_with_conflicting_labels_is_excluded(chat, tmp_path):
    rows = [
        InputRow("row", text, {"label": label})
        for text, label in [("poem", 0), ("poem", 1), ("river", 0), ("river", 0)]
    ]
    with ActivationCache(chat.backend, select_pooling(chat.backend, "default"), tmp_path) as cache:
        dataset = collect_examples(rows, cache)
    assert (len(dataset.examples), dataset.conflicting_label_count) == (1, 1)
