"""Runs the detectors on one text segment, and caches the scores."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from promptweir.core.cpu import get_cpu_count
from promptweir.core.errors import CheckError
from promptweir.core.messages import Role
from promptweir.core.policy import ActionThresholds, Policy
from promptweir.core.settings import Settings
from promptweir.core.verdict import Evidence, Threat
from promptweir.screen.category_features import CategoryModel
from promptweir.screen.detectors.base import CheckContext, DetectorInput, TextDetector, ThreatScore
from promptweir.screen.detectors.cascade import CascadeDetector
from promptweir.screen.detectors.huggingface import HuggingFaceDetector
from promptweir.screen.detectors.paper_baseline import PaperBaselineDetector
from promptweir.screen.detectors.signatures import SignatureDetector
from promptweir.screen.fork_safety import register_fork_handler
from promptweir.screen.models.loader import BUNDLED_MODEL_DIRECTORY, ScreenModel
from promptweir.screen.normalize import get_unchecked_reason, normalize_text

_MAX_ENCODER_THREADS = 4  # one window is too small to benefit from more


@dataclass(frozen=True, slots=True)
class SegmentResult:
    """The detectors' output for one segment. It contains no action and none of the text."""

    scores: dict[Threat, float]
    max_score: float = 0.0
    evidence: tuple[Evidence, ...] = ()
    """For the flagged scores, most severe first."""
    unchecked_reason: str | None = None


class DetectorPipeline:
    def __init__(self, settings: Settings) -> None:
        thread_count = min(settings.threads or get_cpu_count(), _MAX_ENCODER_THREADS)
        self.model = ScreenModel(settings.model or BUNDLED_MODEL_DIRECTORY, thread_count=thread_count)
        category_model = (
            CategoryModel.from_file(settings.weights)
            if settings.weights
            else CategoryModel.from_profile(settings.profile)
        )
        is_baseline = settings.profile == "published"
        self.model_version = "published" if is_baseline else self.model.manifest.version
        self._detectors: list[TextDetector] = [
            SignatureDetector(settings.signatures, settings.disabled_signatures),
            PaperBaselineDetector(category_model) if is_baseline else CascadeDetector(self.model, category_model),
            *map(HuggingFaceDetector, settings.classifiers),
        ]
        # Not cachetools.LRUCache, whose slower lookup is measurable on a long cached conversation.
        self._cache: OrderedDict[tuple[bytes, str, bool], SegmentResult] = OrderedDict()
        self._cache_size = settings.cache_size
        self._lock = threading.Lock()
        register_fork_handler(self)

    def reset_after_fork(self) -> None:
        self._lock = threading.Lock()

    def is_cached(self, text: str, role: Role, policy: Policy, all_spans: bool) -> bool:
        key = _compute_cache_key(text, role, policy, all_spans)
        with self._lock:
            return key in self._cache

    def score_segment(self, text: str, role: Role, policy: Policy, context: CheckContext) -> SegmentResult:
        key = _compute_cache_key(text, role, policy, context.all_spans)
        with self._lock:
            if (result := self._cache.get(key)) is not None:
                self._cache.move_to_end(key)
                return result
        result = self.run_detectors(text, role, policy.thresholds[role], context)
        with self._lock:
            self._cache[key] = result
            if len(self._cache) > self._cache_size:
                self._cache.popitem(last=False)
        return result

    def run_detectors(
        self, text: str, role: Role, thresholds: Mapping[Threat, ActionThresholds], context: CheckContext
    ) -> SegmentResult:
        if not thresholds or not text or text.isspace():
            return SegmentResult({})
        detector_input = DetectorInput(text, normalize_text(text, self.model.lexicon), role, thresholds)
        context.record_timing("normalize")
        highest_scores: dict[Threat, ThreatScore] = {}
        all_scores: list[ThreatScore] = []
        for step in (step for detector in self._detectors for step in detector.score_input(detector_input, context)):
            for item in step:
                if not 0 <= item.score <= 1:
                    raise CheckError("A detector returned a score that is not a number from 0 to 1.")
                if item.threat not in highest_scores or item.score > highest_scores[item.threat].score:
                    highest_scores[item.threat] = item
            if context.all_spans:
                all_scores += step
            elif any(item.score >= thresholds[item.threat].block_at for item in step):
                break
        flagged_scores = [
            item
            for item in (all_scores if context.all_spans else highest_scores.values())
            if item.score >= thresholds[item.threat].min_flagged_score
        ]
        scores = {threat: item.score for threat, item in highest_scores.items()}
        return SegmentResult(
            scores,
            max(scores.values(), default=0.0),
            _build_evidence(flagged_scores, thresholds, context) if flagged_scores else (),
            get_unchecked_reason(detector_input.normalized_texts),
        )


def _compute_cache_key(text: str, role: Role, policy: Policy, all_spans: bool) -> tuple[bytes, str, bool]:
    """The key includes the role's thresholds, because they determine where the detectors stop early."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest(), policy.cache_keys[role], all_spans


def _build_evidence(
    flagged_scores: list[ThreatScore], thresholds: Mapping[Threat, ActionThresholds], context: CheckContext
) -> tuple[Evidence, ...]:
    """Return one item for each distinct detector, threat and span, most severe first."""
    flagged_scores.sort(key=lambda item: (item.score >= thresholds[item.threat].block_at, item.score), reverse=True)
    distinct_evidence: dict[tuple[str, Threat, tuple[int, int]], Evidence] = {}
    for evidence in (item.build_evidence() for item in flagged_scores if item.build_evidence):
        distinct_evidence.setdefault((evidence.layer, evidence.threat, evidence.span), evidence)
    context.record_timing("explain")
    return tuple(distinct_evidence.values())
