"""Pins the bundled model's scores. A new model version needs its own entry in samples/reference_scores.json."""

import json
from pathlib import Path

import pytest

REFERENCE_SCORES = json.loads((Path(__file__).parent / "samples" / "reference_scores.json").read_bytes())


def test_bundled_model_reproduces_reference_scores(guard):
    for case in REFERENCE_SCORES[guard.model_version]:
        verdict = guard.check(case["text"], role=case["role"])
        # int8 kernels round differently on different processors.
        assert verdict.scores == pytest.approx(case["scores"], rel=0.05, abs=0.002), case["text"]
        assert verdict.action == case["action"], case["text"]
