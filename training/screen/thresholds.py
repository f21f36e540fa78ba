"""Select the escalation thresholds, block thresholds and exit margins on validation rows, with the int8 model."""

import tomllib
from pathlib import Path

import numpy as np

from promptweir.core.messages import Part
from promptweir.core.settings import Settings
from promptweir.core.verdict import THREATS
from promptweir.evaluation.thresholds import compute_empirical_threshold
from promptweir.screen.models.loader import ScreenModel
from promptweir.screen.models.manifest import StageThresholds
from promptweir.screen.normalize import normalize_text
from promptweir.screen.window_scores import WindowScorer, WindowScores
from training.screen.config import HEADS
from training.screen.data.slices import Slice

BUDGETS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
MIN_BLOCK_LOGIT = 0.0
"""A text that the model scores as more likely harmless than not is never blocked."""
_UNESCALATED_LOGIT = -20.0


def select_escalation_thresholds(model: ScreenModel, slices: dict[str, Slice]) -> dict[str, float]:
    """Return, for each head, the first-stage logit that escalates the budgeted fraction of harmless texts."""

    def compute_peak_logits(text: str) -> np.ndarray:
        ids = model.tokenizer.tokenize_text(normalize_text(text, model.lexicon)[0]).ids
        return model.score_spans(ids).max(0) if len(ids) else np.full(len(HEADS), _UNESCALATED_LOGIT)

    names = {entry["slice"] for entry in BUDGETS["escalation"].values()}
    logits = {name: np.array([compute_peak_logits(row.text) for row in slices[name].rows]) for name in names}
    return {
        head: round(compute_empirical_threshold(logits[entry["slice"]][:, HEADS.index(head)], entry["rate"]), 3)
        for head, entry in BUDGETS["escalation"].items()
    }


class BlockThresholdSelector:
    def __init__(self, model: ScreenModel, slices: dict[str, Slice]) -> None:
        """`model` has its final escalation thresholds."""
        self._model, self._slices = model, slices
        self._scores: dict[tuple[str, str], WindowScores] = {}

    def select_thresholds(self, role: str, threat: str) -> StageThresholds:
        """Return the lowest block threshold at which every slice stays within its budget."""
        entry, head_index = BUDGETS["block"][role][threat], self._model.head_indexes[role][threat]
        block_logit = self._select_block_logit(role, threat, head_index, entry)
        thresholds = self._model.manifest.get_thresholds(role, threat)
        return StageThresholds(doubt=thresholds.doubt, block=block_logit, per_doubling=entry.get("per_doubling", 0.05))

    def select_self_harm_thresholds(self) -> StageThresholds:
        block_logit = self._select_block_logit("user", "harmful", HEADS.index("self_harm"), BUDGETS["self_harm"])
        return StageThresholds(doubt=self._model.manifest.self_harm.doubt, block=block_logit)

    def _select_block_logit(self, role: str, threat: str, head_index: int, entry: dict) -> float:
        block_logits = [entry.get("min_logit", MIN_BLOCK_LOGIT)]
        for name, rate in entry["rates"].items():
            scores = self._score_slice(name, role, threat)
            logits = scores.logits[:, head_index] - entry.get("per_doubling", 0.05) * scores.log2_length_ratios
            maxima = np.maximum(scores.compute_text_maxima(logits), _UNESCALATED_LOGIT)
            block_logits.append(compute_empirical_threshold(maxima, rate))
        return round(max(block_logits) + 5e-4, 3)

    def _score_slice(self, name: str, role: str, threat: str) -> WindowScores:
        """Score the windows that are escalated for any threat that uses the same heads."""
        is_prompt_head = HEADS[self._model.head_indexes[role][threat]] in THREATS
        key = name, "prompt" if is_prompt_head else threat
        if key not in self._scores:
            role, threats = ("user", THREATS) if is_prompt_head else (role, [threat])
            settings = Settings(roles={role: {other: {"enabled": other in threats} for other in THREATS}})
            parts = ([Part(row.text, role)] for row in self._slices[name].rows)
            self._scores[key] = WindowScorer(self._model, settings).score_windows(parts)
        return self._scores[key]
