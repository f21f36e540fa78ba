import numpy as np
import pytest

from promptweir import Guard, Settings
from promptweir.core.errors import DataError
from promptweir.data.rows import create_row
from promptweir.learn.calibration import MIN_BLOCK_LOGIT, calibrate_detector, calibrate_model, compute_shift
from promptweir.learn.model_registry import ModelRegistry
from tests.learn.texts import ATTACK, HARMLESS_TEXTS, SCAM, STAFF_COMMANDS


def create_rows(texts, **fields):
    return [create_row(f"line {number}", {"text": text, **fields}, None) for number, text in enumerate(texts, 1)]


@pytest.fixture(scope="module")
def traffic_texts(guard):
    """The staff commands that no signature blocks, and the harmless texts."""
    return [
        text for text in STAFF_COMMANDS if all(evidence.layer != "signature" for evidence in guard.check(text).evidence)
    ] + HARMLESS_TEXTS


def test_rate_bound_is_satisfied_at_the_stated_confidence():
    generator = np.random.default_rng(0)
    true_rates = np.array([1 - compute_shift(generator.random(1500), 0.01, 0.95, -9) + 1e-3 for _ in range(1000)])
    assert np.mean(true_rates <= 0.01) >= 0.94
    assert np.median(true_rates) > 0.005


def test_calibration_raises_one_role_threshold_and_reports_recall_loss(guard, traffic_texts, tmp_path):
    result = calibrate_model(
        create_rows(traffic_texts) + create_rows(SCAM, label=1) + create_rows(HARMLESS_TEXTS, role="tool"),
        tmp_path,
        0.2,
    )
    traffic, attacks, *reference_results = result.changes
    calibrated = Guard(model=tmp_path)
    assert traffic.before == sum(guard.check(text).blocked for text in traffic_texts) > 0.2 * len(traffic_texts)
    assert traffic.after == sum(calibrated.check(text).blocked for text in traffic_texts) < 0.2 * len(traffic_texts)
    assert (attacks.name, attacks.rows) == ("your attacks", len(SCAM))
    assert sum(change.after for change in reference_results) < sum(change.before for change in reference_results)
    assert "too few" in result.skipped["tool"]
    assert calibrated.model.manifest.lines["tool"] == guard.model.manifest.lines["tool"]
    assert calibrated.model_version != guard.model_version
    assert ModelRegistry(tmp_path).roll_back_current_version().model_version == guard.model_version


def test_calibration_uses_the_configured_block_thresholds(traffic_texts, tmp_path):
    settings = Settings(roles={"user": {"attack": {"block_at": 0.2}}})
    result = calibrate_model(create_rows(traffic_texts), tmp_path, 0.2, settings=settings)
    guard = Guard(tmp_path, settings=settings)
    assert result.changes[0].after == sum(guard.check(text).blocked for text in traffic_texts)


def test_repeated_calibration_stops_at_the_minimum_logit(tmp_path):
    for _ in range(2):
        calibrate_model(create_rows([HARMLESS_TEXTS[0]] * 30), tmp_path, 0.1)
    thresholds = Guard(model=tmp_path).model.manifest.lines["user"]
    assert min(entry.block for entry in thresholds.values()) == pytest.approx(MIN_BLOCK_LOGIT, abs=0.01)


def test_calibration_preserves_correction_and_learning_preserves_thresholds(
    learn_texts, registry_directory, traffic_texts
):
    learn_texts(SCAM)
    calibrate_model(create_rows(traffic_texts), registry_directory, 0.5)
    calibrated = Guard(model=registry_directory).model
    assert calibrated.corrections
    learn_texts(harmless=HARMLESS_TEXTS)
    assert Guard(model=registry_directory).model.manifest.lines == calibrated.manifest.lines


@pytest.mark.parametrize(
    ("input_rows", "rate", "expected_message"),
    [
        (create_rows(HARMLESS_TEXTS), 0.005, "Give at least 598"),
        ([], 0.1, "no rows"),
        (create_rows(HARMLESS_TEXTS), 5, "between 0 and 1"),
        (create_rows(HARMLESS_TEXTS), float("nan"), "between 0 and 1"),
        (create_rows([HARMLESS_TEXTS[0]] * 30 + [ATTACK] * 10), 0.1, "Signatures.* block 10 of 40"),
        (create_rows([HARMLESS_TEXTS[0]] * 30 + [None]), 0.1, "line 31"),
        (create_rows(HARMLESS_TEXTS, role="chef"), 0.1, "Unknown role"),
    ],
)
def test_invalid_calibration_input_is_rejected_without_output(tmp_path, input_rows, rate, expected_message):
    with pytest.raises(DataError, match=expected_message):
        calibrate_model(input_rows, tmp_path / "out", rate)
    assert not (tmp_path / "out").exists()


def test_calibrate_detector_returns_a_threshold_for_any_detector(guard, traffic_texts):
    threshold, (traffic, attacks) = calibrate_detector(guard, create_rows(traffic_texts), 0.2, known_attacks=[ATTACK])
    assert (
        traffic.after == sum(guard.check(text).score >= threshold for text in traffic_texts) < 0.2 * len(traffic_texts)
    )
    assert (attacks.name, attacks.before) == ("reference attacks", 1)


@pytest.mark.parametrize("block_at", [0.05, 0.95])
def test_calibration_of_a_corrected_model_matches_the_guard(learn_texts, registry_directory, traffic_texts, block_at):
    learn_texts(SCAM)
    settings, texts = Settings(roles={"user": {"attack": {"block_at": block_at}}}), [*traffic_texts, *SCAM]
    blocked_before = sum(verdict.blocked for verdict in Guard(registry_directory, settings=settings).check_many(texts))
    change = calibrate_model(create_rows(texts), registry_directory, 0.3, settings=settings).changes[0]
    blocked_after = sum(verdict.blocked for verdict in Guard(registry_directory, settings=settings).check_many(texts))
    assert (change.before, change.after) == (blocked_before, blocked_after)
    assert blocked_after < 0.3 * len(texts)
