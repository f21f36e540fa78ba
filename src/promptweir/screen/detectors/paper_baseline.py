"""The second paper's detector, as a baseline. docs/published-profile.md explains why it is not the default."""

from collections.abc import Iterator

import numpy as np
from tokenizers import Tokenizer

from promptweir.core.errors import ModelError
from promptweir.core.verdict import Evidence
from promptweir.screen.category_features import CategoryModel, extract_features, load_markers
from promptweir.screen.detectors.base import CheckContext, DetectorInput, ThreatScore
from promptweir.screen.models.onnx_session import open_session
from promptweir.screen.models.stages import Floats

PRETRAINED_ENCODER = "Xenova/all-MiniLM-L6-v2"  # the float32 ONNX export of sentence-transformers/all-MiniLM-L6-v2
_MAX_TOKENS = 254  # with its two special tokens, the length at which sentence-transformers truncates


class PaperBaselineDetector:
    def __init__(self, category_model: CategoryModel) -> None:
        from huggingface_hub import hf_hub_download

        try:
            model, tokenizer = (
                hf_hub_download(PRETRAINED_ENCODER, name) for name in ("onnx/model.onnx", "tokenizer.json")
            )
        except Exception as error:
            raise ModelError(f"The published profile needs {PRETRAINED_ENCODER} from Hugging Face: {error}") from error
        self._category_model = category_model
        self._session = open_session(model, 1)
        self._tokenizer = Tokenizer.from_file(tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True
        self._persona_embeddings = np.concatenate([self.embed_windows(persona) for persona in load_markers()["R"]])

    def embed_windows(self, text: str, context: CheckContext | None = None) -> Floats:
        """Return embeddings of shape [windows, width]. The pretrained model alone would truncate a long text."""
        start_id, *ids, end_id = self._tokenizer.encode(text.encode(errors="replace").decode()).ids
        embeddings = []
        for start in range(0, max(1, len(ids)), _MAX_TOKENS):
            if context:
                context.count_window()
            window = np.array([[start_id, *ids[start : start + _MAX_TOKENS], end_id]], dtype=np.int64)
            inputs = {"input_ids": window, "attention_mask": np.ones_like(window), "token_type_ids": window * 0}
            mean = self._session.run(None, inputs)[0][0].mean(0)
            embeddings.append(mean / np.linalg.norm(mean))
        return np.array(embeddings)

    def compute_features(self, text: str, context: CheckContext | None = None) -> dict[str, float]:
        return extract_features(
            text, role_similarity=float((self.embed_windows(text, context) @ self._persona_embeddings.T).max())
        )

    def score_input(self, detector_input: DetectorInput, context: CheckContext) -> Iterator[list[ThreatScore]]:
        if "attack" not in detector_input.thresholds:
            return
        features = self.compute_features(detector_input.text, context)
        scores = self._category_model.compute_scores(features)
        # Equation 10: only the highest-scoring category is compared with its threshold.
        category = max(scores, key=scores.__getitem__)
        threshold = self._category_model.categories[category].threshold
        evidence = Evidence(
            layer="published",
            threat="attack",
            score=_rescale_score(scores[category], threshold),
            reason=f"weighted score {scores[category]:.2f} against a threshold of {threshold:g}",
            span=(0, len(detector_input.text)),
            category=category,
            features=features,
        )
        context.record_timing("features")
        yield [ThreatScore("attack", evidence.score, lambda: evidence)]


def _rescale_score(value: float, threshold: float) -> float:
    """Map `value` to [0, 1), with `threshold` at 0.5."""
    return value**2 / (value**2 + threshold**2) if value > 0 else 0.0
