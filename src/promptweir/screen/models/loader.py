"""Loads a model directory as a `ScreenModel`, the only interface to the model's tokenizer and stages."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy

from promptweir.core.errors import ModelError, PromptweirError
from promptweir.core.messages import ROLES, Role
from promptweir.core.verdict import THREATS, Category, Threat
from promptweir.screen.models.kernel_correction import (
    CORRECTION_METADATA_FILE,
    CORRECTION_WEIGHTS_FILE,
    KernelCorrection,
    deserialize_corrections,
)
from promptweir.screen.models.manifest import ScreenManifest, StageThresholds
from promptweir.screen.models.stages import (
    EncoderOutput,
    ExitThresholds,
    Floats,
    NgramStage,
    SingleGraphEncoder,
    StagedEncoder,
    WindowEncoder,
)
from promptweir.screen.models.tokenization import (
    AsciiWordPieceTokenizer,
    MultilingualTokenizer,
    TextTokenizer,
    TokenIds,
    TokenizedText,
)
from promptweir.screen.models.windows import WindowRange
from promptweir.screen.normalize import Lexicon
from promptweir.screen.normalize.normalized_text import Span

BUNDLED_MODEL_DIRECTORY = Path(__file__).parent / "bundled"
CURRENT_VERSION_FILE = "current.json"

_MIN_LOGIT_FOR_OBFUSCATION_WEIGHT = -1.0  # obfuscation alone never blocks harmless text
_PEAK_LOGIT_RANGE = 3.0
_TOKENIZER_TYPES: dict[str, Callable[[bytes], TextTokenizer]] = {
    "ascii_wordpiece": AsciiWordPieceTokenizer,
    "multilingual": MultilingualTokenizer,
}


def resolve_model_directory(directory: Path) -> Path:
    """Return the directory of the current version if `directory` is a model registry, and otherwise `directory`."""
    if not (pointer_path := directory / CURRENT_VERSION_FILE).exists():
        return directory
    try:
        fields = json.loads(pointer_path.read_bytes())
        if fields["format_version"] != 1:
            raise ModelError(f"{pointer_path} is from a later release. Upgrade promptweir.")
        return directory / "versions" / str(int(fields["number"]))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ModelError(
            f"Cannot read {pointer_path} ({error}). Choose a version with `promptweir rollback --to`."
        ) from None


@dataclass(frozen=True, slots=True)
class ReferenceAttacks:
    """Known attacks, whose nearest neighbors determine the category in the evidence."""

    texts: list[str]
    categories: list[Category]
    embeddings: Floats  # [references, width]

    def compute_similarities(self, embedding: Floats) -> Floats:
        similarities: Floats = np.einsum("rw,w->r", self.embeddings, embedding)  # einsum starts no BLAS threads
        return similarities


@dataclass(frozen=True, slots=True)
class ScoredWindow:
    """The model's output for `tokens.ids[start:end]`."""

    tokens: TokenizedText
    start: int
    end: int
    encoder_output: EncoderOutput
    logits: Floats  # [heads], the weighted sum of both stages

    def find_peak_span(self, head_index: int) -> Span:
        """Return the source span of the maximum subarray of token logits, measured from 3 under their peak."""
        logits = self.encoder_output.token_logits[:, head_index]
        prefix_sums = np.concatenate([[0.0], np.cumsum(logits - (logits.max() - _PEAK_LOGIT_RANGE))])
        end = int(np.argmax(prefix_sums - np.minimum.accumulate(prefix_sums)))
        return self.tokens.map_to_source_span(self.start + int(np.argmin(prefix_sums[:end])), self.start + end)


class ScreenModel:
    """Thread-safe. Inference files are read at construction, so the directory can be replaced afterward."""

    def __init__(self, directory: Path = BUNDLED_MODEL_DIRECTORY, *, thread_count: int = 1) -> None:
        self.directory = resolve_model_directory(directory)
        self.manifest = manifest = ScreenManifest.from_directory(self.directory)
        self.window_layout = manifest.window_layout
        self.head_indexes = {
            role: {threat: manifest.get_head_index(role, threat) for threat in THREATS} for role in ROLES
        }
        self._escalation_rules = {
            role: {threat: self._list_escalation_rules(role, threat) for threat in THREATS} for role in ROLES
        }
        self._thread_count = thread_count
        self.corrections: dict[Role, KernelCorrection] = {}
        try:
            self.lexicon = Lexicon(self.read_file("words.txt").decode().split())
            self.tokenizer: TextTokenizer = _TOKENIZER_TYPES[manifest.tokenizer.type](
                self.read_file(manifest.tokenizer.file)
            )
            self._first_stage = NgramStage(self.read_file("ngrams.onnx"), self.window_layout)
            self.encoder = self._load_encoder()
            self._reference_files = self.read_file("references.json"), self.read_file("references.safetensors")
            if CORRECTION_WEIGHTS_FILE in manifest.files:
                self.corrections = deserialize_corrections(
                    self.read_file(CORRECTION_WEIGHTS_FILE), self.read_file(CORRECTION_METADATA_FILE)
                )
        except PromptweirError:
            raise
        except Exception as error:
            raise ModelError(f"The model in {directory} does not load: {error}") from error

    def read_file(self, name: str) -> bytes:
        return self.manifest.read_file(self.directory, name)

    def read_all_files(self) -> dict[str, bytes]:
        return {name: self.read_file(name) for name in self.manifest.files}

    @cached_property
    def references(self) -> ReferenceAttacks:
        entries, arrays = json.loads(self._reference_files[0]), safetensors.numpy.load(self._reference_files[1])
        return ReferenceAttacks(
            [entry["text"] for entry in entries],
            [Category(entry["category"]) for entry in entries],
            arrays["embeddings"].astype(np.float32),
        )

    @property
    def embedding_width(self) -> int:
        return int(self.references.embeddings.shape[1])

    def get_escalation_offset(self, role: Role) -> float:
        """Return how many logits the learned correction of `role` lowers its escalation thresholds."""
        return self.corrections[role].escalation_offset if role in self.corrections else 0.0

    def score_spans(self, ids: TokenIds) -> Floats:
        """Run the first stage, and return logits of shape [spans, heads]."""
        return self._first_stage.score_spans(ids)

    def get_self_harm_thresholds(self, role: Role, threats: Collection[Threat]) -> StageThresholds | None:
        """Return None unless the model has a self_harm head and it applies to `role` with `threats` enabled."""
        return self.manifest.self_harm if role == "user" and "harmful" in threats else None

    def compute_escalation_margins(
        self, span_logits: Floats, role: Role, threats: Collection[Threat]
    ) -> dict[Threat, float]:
        """Return how far the highest span is above each threat's escalation threshold."""
        peak_logits = [*map(max, zip(*span_logits.tolist(), strict=True))]  # faster than numpy for a few spans
        rules = self._escalation_rules[role]
        return {
            threat: max([peak_logits[index] - threshold for index, threshold in rules[threat]]) for threat in threats
        }

    def select_windows(
        self, tokens: TokenizedText, span_logits: Floats, role: Role, threats: Collection[Threat], min_margin: float
    ) -> Iterator[WindowRange]:
        """Yield windows for the spans whose logit is at least `min_margin` above an escalation threshold."""
        rules = [rule for threat in threats for rule in self._escalation_rules[role][threat]]
        margins = span_logits[:, [index for index, _ in rules]] - [threshold for _, threshold in rules]
        return self.window_layout.select_windows(margins.max(1), len(tokens.ids), min_margin)

    def score_window(
        self,
        tokens: TokenizedText,
        span_logits: Floats,
        token_range: WindowRange,
        exit_thresholds: ExitThresholds | None = None,
        *,
        single_threaded: bool = False,
    ) -> ScoredWindow:
        """Combine both stages for one window. Logits that are far from `exit_thresholds` may be estimates."""
        start, end, _ = token_range
        ngram_weight = self.manifest.ngram_weight
        obfuscation_weight = self.manifest.disguise_weight if tokens.normalized_text.obfuscations else 0.0
        ngram_logits = ngram_weight * span_logits[self.window_layout.get_overlapping_spans(start, end)].max(0)
        if exit_thresholds is not None:
            exit_thresholds = ExitThresholds(
                flag=(exit_thresholds.flag - ngram_logits - obfuscation_weight) / (1 - ngram_weight),
                block=(exit_thresholds.block - ngram_logits) / (1 - ngram_weight),
            )
        output = self.encoder.encode_window(
            tokens.ids[start:end], exit_thresholds, 1 if single_threaded else self._thread_count
        )
        window = ScoredWindow(tokens, start, end, output, ngram_logits + (1 - ngram_weight) * output.logits)
        for index in self.manifest.obfuscation_head_indexes if obfuscation_weight else ():
            is_suspicious = window.logits[index] > _MIN_LOGIT_FOR_OBFUSCATION_WEIGHT
            if is_suspicious and tokens.normalized_text.find_obfuscations(window.find_peak_span(index)):
                window.logits[index] += obfuscation_weight
        return window

    def _list_escalation_rules(self, role: Role, threat: Threat) -> list[tuple[int, float]]:
        """Return the head indexes and first-stage logits at which a span is escalated on behalf of `threat`."""
        rules = [(self.head_indexes[role][threat], self.manifest.get_thresholds(role, threat).doubt)]
        if self_harm := self.get_self_harm_thresholds(role, [threat]):
            rules.append((self.manifest.heads.index("self_harm"), self_harm.doubt))
        return rules

    def _load_encoder(self) -> WindowEncoder:
        manifest = self.manifest
        if manifest.encoder_stages:
            return StagedEncoder(manifest.encoder_stages, self.read_file, self._thread_count)
        onnx_model = self.read_file("encoder.onnx")
        return SingleGraphEncoder(onnx_model, len(manifest.heads), manifest.exit_margin, self._thread_count)
