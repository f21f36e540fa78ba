"""Classifier inference in numpy: a prompt's pooled vectors, [vectors, layers, width], to a logit for each span.

`einsum` is used instead of BLAS, whose threads would compete with the backend's during a forward pass.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Tensors = Mapping[str, Floats]


class MlpClassifier:
    """One hidden layer over the suffix tokens' mean and a span's mean and maximum, at several model layers."""

    def __init__(self, tensors: Tensors) -> None:
        self._weight = tensors["weight"].astype(np.float32) / tensors["scale"]  # [hidden, 3, layers, width]
        self._bias = tensors["bias"] - np.einsum("hplw,plw->h", self._weight, tensors["mean"].astype(np.float64))
        self._output_weight, self._output_bias = tensors["out"], tensors["out_bias"]

    def compute_logits(self, pooled: Floats) -> Floats:
        pooled = pooled.astype(np.float32, copy=False)
        suffix_term = np.einsum("hlw,lw->h", self._weight[:, 0], pooled[0])
        span_terms = np.einsum("hplw,splw->sh", self._weight[:, 1:], pooled[1:].reshape(-1, 2, *pooled.shape[1:]))
        hidden = np.maximum(span_terms + suffix_term + self._bias, 0)
        logits: Floats = np.einsum("sh,h->s", hidden, self._output_weight) + self._output_bias
        return logits


class SvmClassifier:
    """scikit-learn's StandardScaler and RBF SVC, on the last token's state at one layer."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._support_vectors = tensors["support_vectors"].astype(np.float64)
        self._squared_norms = np.einsum("vw,vw->v", self._support_vectors, self._support_vectors)

    def compute_logits(self, pooled: Floats) -> Floats:
        features = (pooled[0, 0] - self._tensors["mean"]) / self._tensors["scale"]
        dot_products = np.einsum("vw,w->v", self._support_vectors, features)
        squared_distances = self._squared_norms - 2 * dot_products + np.square(features).sum()
        kernel = np.exp(-self._tensors["gamma"] * squared_distances)
        logits: Floats = (kernel * self._tensors["coefficients"]).sum() + self._tensors["intercept"]
        return logits
