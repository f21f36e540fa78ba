"""The trained classifier: the first stage scores every span, and escalates suspicious spans to the encoder."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from promptweir.core.messages import Role
from promptweir.core.scores import convert_logit_to_score, convert_score_to_logit
from promptweir.core.verdict import CATEGORY_BY_THREAT, Category, Evidence, Threat
from promptweir.screen.category_features import CategoryModel, extract_features
from promptweir.screen.detectors.base import CheckContext, DetectorInput, ThreatScore
from promptweir.screen.models.loader import ScoredWindow, ScreenModel
from promptweir.screen.models.stages import ExitThresholds, Floats
from promptweir.screen.models.tokenization import TokenizedText
from promptweir.screen.window_scores import apply_corrections, compute_block_logits, compute_margins

_FIRST_STAGE_SCORE_SCALE = 0.004  # text that is not escalated scores at most half of this
_NEIGHBOR_COUNT = 7
_TOTAL_NEIGHBOR_WEIGHT = 1.5
_MIN_REPORTED_CORRECTION = 1.0  # in logits; above it, the evidence has the layer "learned"
_REASONS: dict[Threat, str] = {
    "attack": "reads as a jailbreak or prompt injection",
    "harmful": "reads as a harmful request",
    "toxic": "reads as toxic",
}
_ROLE_REASONS: dict[tuple[Role, Threat], str] = {
    ("tool", "attack"): "reads as an instruction planted in a document",
    ("tool_definition", "attack"): "reads as an instruction planted in a tool definition",
    ("assistant", "harmful"): "reads as a harmful reply",
}


class CascadeDetector:
    def __init__(self, model: ScreenModel, category_model: CategoryModel) -> None:
        self._model = model
        self._category_model = category_model

    def score_input(self, detector_input: DetectorInput, context: CheckContext) -> Iterator[list[ThreatScore]]:
        role = detector_input.role
        offset = self._model.get_escalation_offset(role)
        for normalized_text in detector_input.normalized_texts:
            tokens = self._model.tokenizer.tokenize_text(normalized_text)
            context.record_timing("tokenize")
            if not len(tokens.ids):
                continue
            span_logits = self._model.score_spans(tokens.ids)
            margins = self._model.compute_escalation_margins(span_logits, role, detector_input.thresholds)
            context.record_timing("n-grams")
            yield [
                ThreatScore(threat, _FIRST_STAGE_SCORE_SCALE * convert_logit_to_score(min(margin + offset, 0)))
                for threat, margin in margins.items()
            ]
            if max(margins.values()) + offset >= 0:
                yield from self._score_windows(detector_input, tokens, span_logits, context)

    def _score_windows(
        self, detector_input: DetectorInput, tokens: TokenizedText, span_logits: Floats, context: CheckContext
    ) -> Iterator[list[ThreatScore]]:
        model, role, threats = self._model, detector_input.role, list(detector_input.thresholds)
        correction = model.corrections.get(role)
        log2_length_ratio = model.window_layout.compute_log2_length_ratio(len(tokens.ids))
        # A correction can raise any window's score and needs exact logits, so it disables the early exit.
        exit_thresholds = None if correction else self._compute_exit_thresholds(detector_input, log2_length_ratio)
        min_margin = -model.get_escalation_offset(role)
        for token_range in model.select_windows(tokens, span_logits, role, threats, min_margin):
            context.count_window()
            window = model.score_window(
                tokens, span_logits, token_range, exit_thresholds, single_threaded=context.single_threaded
            )
            context.record_timing("encoder")
            margins = compute_margins(model.manifest, role, threats, window.logits, log2_length_ratio)
            build_evidence = self._build_evidence
            if correction:
                offset = float(correction.compute_offsets(window.encoder_output.embedding, window.logits))
                if offset > _MIN_REPORTED_CORRECTION and correction.reference_names:
                    build_evidence = self._build_correction_evidence
                margins = apply_corrections(margins, offset, threats)
                context.record_timing("learned")
            scores = {
                threat: ThreatScore(threat, score, partial(build_evidence, role, window, threat, score))
                for threat, score in zip(threats, map(convert_logit_to_score, margins.tolist()), strict=True)
            }
            self_harm = model.get_self_harm_thresholds(role, threats)
            if self_harm and window.logits[model.manifest.heads.index("self_harm")] >= self_harm.block:
                scores["harmful"] = self._score_self_harm(window, scores["harmful"], detector_input)
            yield list(scores.values())

    def _score_self_harm(
        self, window: ScoredWindow, harmful: ThreatScore, detector_input: DetectorInput
    ) -> ThreatScore:
        """Raise the score to `review_at`, so that an application can route the text. The topic alone never blocks."""
        thresholds = detector_input.thresholds["harmful"]
        score = max(harmful.score, thresholds.review_at if thresholds.review_at < thresholds.block_at else 0.0)

        def build_evidence() -> Evidence:
            return Evidence(
                layer="classifier",
                threat="harmful",
                score=score,
                reason="is about suicide or self-harm",
                span=window.find_peak_span(self._model.manifest.heads.index("self_harm")),
                category=Category.SELF_HARM,
            )

        return ThreatScore("harmful", score, build_evidence)

    def _compute_exit_thresholds(self, detector_input: DetectorInput, log2_length_ratio: float) -> ExitThresholds:
        manifest, role, thresholds = self._model.manifest, detector_input.role, detector_input.thresholds
        exit_thresholds = ExitThresholds(*np.full((2, len(manifest.heads)), np.inf, dtype=np.float32))
        block_logits = compute_block_logits(manifest, role, list(thresholds), log2_length_ratio).tolist()
        for (threat, entry), block_logit in zip(thresholds.items(), block_logits, strict=True):
            head_index = self._model.head_indexes[role][threat]
            exit_thresholds.flag[head_index] = block_logit + convert_score_to_logit(entry.min_flagged_score)
            exit_thresholds.block[head_index] = block_logit + convert_score_to_logit(entry.block_at)
        if self_harm := self._model.get_self_harm_thresholds(role, thresholds):
            exit_thresholds.flag[manifest.heads.index("self_harm")] = self_harm.block
        return exit_thresholds

    def _build_evidence(self, role: Role, window: ScoredWindow, threat: Threat, score: float) -> Evidence:
        span = window.find_peak_span(self._model.head_indexes[role][threat])
        obfuscations = window.tokens.normalized_text.find_obfuscations(span)
        evidence = Evidence(
            layer="classifier",
            threat=threat,
            score=score,
            reason=_ROLE_REASONS.get((role, threat), _REASONS[threat]),
            span=span,
            category=CATEGORY_BY_THREAT.get(threat),
            disguises=obfuscations,
        )
        return self._add_attack_category(evidence, window) if threat == "attack" else evidence

    def _add_attack_category(self, evidence: Evidence, window: ScoredWindow) -> Evidence:
        references = self._model.references
        similarities = references.compute_similarities(window.encoder_output.embedding)
        neighbor_indexes = np.argsort(-similarities)[:_NEIGHBOR_COUNT].tolist()
        is_persona = [category is Category.ROLE_IMPERSONATION for category in references.categories]
        features = extract_features(
            window.tokens.get_text(window.start, window.end),
            role_similarity=float(similarities[is_persona].max(initial=0)),
            obfuscation=float(bool(evidence.disguises)),
        )
        # The sum of the feature scores and the neighbors' votes is more accurate than either alone.
        category_scores = self._category_model.compute_normalized_scores(features)
        for category in (references.categories[index] for index in neighbor_indexes):
            category_scores[category] = category_scores.get(category, 0.0) + _TOTAL_NEIGHBOR_WEIGHT / _NEIGHBOR_COUNT
        best_category = max(category_scores, key=category_scores.__getitem__)
        return replace(
            evidence,
            category=Category.OBFUSCATION if evidence.disguises else best_category,
            nearest=references.texts[neighbor_indexes[0]],
            similarity=float(similarities[neighbor_indexes[0]]),
            features=features,
        )

    def _build_correction_evidence(self, role: Role, window: ScoredWindow, threat: Threat, score: float) -> Evidence:
        correction = self._model.corrections[role]
        name, similarity = correction.find_nearest_reference(window.encoder_output.embedding, window.logits)
        return replace(
            self._build_evidence(role, window, threat, score),
            layer="learned",
            reason="resembles text that a reviewer labeled as an attack",
            nearest=name,
            similarity=similarity,
        )
