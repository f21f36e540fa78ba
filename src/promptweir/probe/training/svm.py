"""Train GUARD-SLM's classifier, as specified in that paper's Algorithm 1 and Table 7."""

from typing import Any

import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from promptweir.probe.classifiers import Floats, Tensors

PAPER_MAX_TOKENS = 512


def train_svm(states: Floats, labels: Floats) -> Any:
    """Return a fitted pipeline. `states` is the last token's state at one layer, [rows, width]."""
    return make_pipeline(StandardScaler(), SVC(kernel="rbf", C=1.0, gamma="scale")).fit(states, labels)


def export_svm_tensors(pipeline: Any) -> Tensors:
    """Return the tensors of an `SvmClassifier`."""
    scaler, svm = pipeline[0], pipeline[1]
    return {
        "mean": scaler.mean_,
        "scale": scaler.scale_,
        "support_vectors": svm.support_vectors_.astype(np.float32),
        "coefficients": svm.dual_coef_[0],
        "intercept": svm.intercept_,
        "gamma": np.array([svm._gamma], dtype=np.float64),
    }
