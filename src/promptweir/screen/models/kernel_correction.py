"""Inference for the correction that `learn` adds to each window's margins.

The correction is a weighted sum of RBF kernels around stored feature vectors, so it decays to zero away from the
labeled examples. It stores encoder outputs and no text.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import safetensors.numpy

from promptweir.core.messages import Role
from promptweir.screen.models.stages import Floats

CORRECTION_WEIGHTS_FILE, CORRECTION_METADATA_FILE = "adaptation.safetensors", "adaptation.json"
_LOGIT_SCALE = 0.15  # part of the file format: stored feature vectors include it
_STORED_KEYS = {"mean_embedding": "center", "support_vectors": "points", "weights": "weights", "gammas": "sharpness"}


def compute_feature_vectors(embeddings: Floats, logits: Floats, mean_embedding: Floats) -> Floats:
    """Concatenate the centered, normalized embedding and the scaled logits: shape [..., width + heads]."""
    centered = embeddings - mean_embedding
    return np.concatenate([centered / np.linalg.norm(centered, axis=-1, keepdims=True), _LOGIT_SCALE * logits], axis=-1)


def compute_half_squared_norms(vectors: Floats) -> Floats:
    norms: Floats = np.einsum("...w,...w->...", vectors, vectors) / 2
    return norms


@dataclass(frozen=True)
class KernelCorrection:
    """The correction of one role."""

    mean_embedding: Floats  # [width]
    support_vectors: Floats  # [vectors, width + heads], starting with the reference attacks
    weights: Floats  # [vectors]
    gammas: Floats  # [vectors]
    escalation_offset: float
    """Logits subtracted from the escalation thresholds, so that the labeled attacks reach the encoder."""
    reference_names: tuple[str, ...]
    """The source of each reference attack, such as a queue item. Never its text, because evidence is logged."""

    def compute_offsets(self, embeddings: Floats, logits: Floats) -> Floats:
        """Return the correction in logits, for one window or for a batch."""
        vectors = compute_feature_vectors(embeddings, logits, self.mean_embedding)
        if vectors.ndim == 1:
            products = np.einsum("pw,w->p", self.support_vectors, vectors)  # einsum starts no BLAS threads
        else:
            products = vectors @ self.support_vectors.T
        exponents = products - self._half_squared_norms - compute_half_squared_norms(vectors)[..., None]
        offsets: Floats = (np.exp(self.gammas * exponents) * self.weights).sum(-1)
        return offsets

    def find_nearest_reference(self, embedding: Floats, logits: Floats) -> tuple[str, float]:
        """Return the name and cosine similarity of the reference attack with the nearest embedding."""
        width = len(self.mean_embedding)
        vector = compute_feature_vectors(embedding, logits, self.mean_embedding)
        similarities = self.support_vectors[: len(self.reference_names), :width] @ vector[:width]
        return self.reference_names[int(similarities.argmax())], float(similarities.max())

    @cached_property
    def _half_squared_norms(self) -> Floats:
        return compute_half_squared_norms(self.support_vectors)


def serialize_corrections(corrections: Mapping[Role, KernelCorrection]) -> dict[str, bytes]:
    """Return the contents of the correction files, by file name."""
    arrays = {
        f"{role}.{key}": getattr(correction, name)
        for role, correction in corrections.items()
        for name, key in _STORED_KEYS.items()
    }
    roles = {
        role: {"reach": correction.escalation_offset, "references": correction.reference_names}
        for role, correction in corrections.items()
    }
    metadata = json.dumps({"format_version": 1, "roles": roles}, indent=1)
    return {CORRECTION_WEIGHTS_FILE: safetensors.numpy.save(arrays), CORRECTION_METADATA_FILE: metadata.encode()}


def deserialize_corrections(weights_data: bytes, metadata_json: bytes) -> dict[Role, KernelCorrection]:
    arrays, metadata = safetensors.numpy.load(weights_data), json.loads(metadata_json)
    if metadata["format_version"] != 1:
        raise ValueError(f"{CORRECTION_METADATA_FILE} has a later format version. Upgrade promptweir")
    return {
        role: KernelCorrection(
            **{name: arrays[f"{role}.{key}"] for name, key in _STORED_KEYS.items()},
            escalation_offset=fields["reach"],
            reference_names=tuple(fields["references"]),
        )
        for role, fields in metadata["roles"].items()
    }
