"""A detector that runs a user-configured Hugging Face text classifier."""

import math
import threading
from collections.abc import Iterator
from functools import partial

from promptweir.core.errors import ModelError, SettingsError, require_extra
from promptweir.core.scores import convert_logit_to_score
from promptweir.core.settings import ClassifierSettings
from promptweir.core.verdict import CATEGORY_BY_THREAT, Evidence
from promptweir.screen.detectors.base import CheckContext, DetectorInput, ThreatScore
from promptweir.screen.fork_safety import register_fork_handler
from promptweir.screen.normalize.normalized_text import NormalizedText, Span


class HuggingFaceDetector:
    def __init__(self, settings: ClassifierSettings) -> None:
        require_extra("probe", "torch", "transformers")
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(settings.model, split_special_tokens=True)
            self._model = AutoModelForSequenceClassification.from_pretrained(settings.model).eval()
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot load the classifier {settings.model}: {error}") from error
        label_indexes_by_name = {name.lower(): index for index, name in self._model.config.id2label.items()}
        if any(label.lower() not in label_indexes_by_name for label in settings.labels):
            raise SettingsError(f"The labels of {settings.model} are: {', '.join(label_indexes_by_name)}.")
        self._label_indexes = [label_indexes_by_name[label.lower()] for label in settings.labels]
        self._is_multi_label = (
            len(label_indexes_by_name) == 1 or self._model.config.problem_type == "multi_label_classification"
        )
        self._window_tokens = min(self._tokenizer.model_max_length, 512)
        self._settings = settings
        self._lock = threading.Lock()  # the tokenizer changes its own state on each call
        register_fork_handler(self)

    def reset_after_fork(self) -> None:
        import torch

        self._lock = threading.Lock()
        torch.set_num_threads(1)  # an inherited OpenMP thread pool deadlocks on first use

    def score_input(self, detector_input: DetectorInput, context: CheckContext) -> Iterator[list[ThreatScore]]:
        threat = self._settings.threat
        if detector_input.role not in self._settings.roles or threat not in detector_input.thresholds:
            return
        for normalized in detector_input.normalized_texts:
            for ids, span in self._iterate_windows(normalized.text):
                context.count_window()
                score = convert_logit_to_score(
                    _compute_smoothed_logit(self._compute_probability(ids))
                    - _compute_smoothed_logit(self._settings.threshold)
                )
                context.record_timing(self._settings.model)
                yield [ThreatScore(threat, score, partial(self._build_evidence, normalized, span, score))]

    def _iterate_windows(self, text: str) -> Iterator[tuple[list[int], Span]]:
        with self._lock:
            windows = self._tokenizer(
                text,
                max_length=self._window_tokens,
                stride=self._window_tokens // 4,
                truncation=True,
                return_overflowing_tokens=True,
                return_offsets_mapping=True,
            )
        for ids, offsets in zip(windows["input_ids"], windows["offset_mapping"], strict=True):
            if text_offsets := [(start, end) for start, end in offsets if end > start]:
                yield ids, (text_offsets[0][0], text_offsets[-1][1])

    def _compute_probability(self, ids: list[int]) -> float:
        import torch

        with torch.inference_mode():
            logits = self._model(input_ids=torch.tensor([ids])).logits[0]
        return float(
            logits.sigmoid()[self._label_indexes].max()
            if self._is_multi_label
            else logits.softmax(0)[self._label_indexes].sum()
        )

    def _build_evidence(self, normalized: NormalizedText, span: Span, score: float) -> Evidence:
        return Evidence(
            layer=self._settings.model,
            threat=self._settings.threat,
            score=score,
            reason=f"classified as {' or '.join(self._settings.labels)}",
            span=normalized.map_to_source_span(*span),
            category=CATEGORY_BY_THREAT.get(self._settings.threat),
        )


def _compute_smoothed_logit(probability: float) -> float:
    return math.log((probability + 1e-6) / (1 - probability + 1e-6))
