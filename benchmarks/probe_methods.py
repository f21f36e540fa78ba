"""Compare poolings, layers and classifiers on the bundled probes' own split. The scorecard is not used.

python -m benchmarks.probe_methods DATA
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from promptweir.evaluation.thresholds import compute_empirical_threshold
from promptweir.probe import ChatModel
from promptweir.probe.classifiers import MlpClassifier
from promptweir.probe.pooling import PoolingSpec
from promptweir.probe.training.activation_cache import ActivationCache
from promptweir.probe.training.fit import compute_mean_recall, select_pooling
from promptweir.probe.training.mlp import train_mlp
from training.probes.mix import sample_rows

MIDDLE_LAYER_INDEX = 4  # of the seven layers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--llm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype")
    parser.add_argument("--cache", type=Path)
    args = parser.parse_args()
    chat, rows = ChatModel.from_pretrained(args.llm, dtype=args.dtype), list(sample_rows(args.data))
    prompts, default_pooling = (
        [chat.backend.encode_prompt(row.text) for row in rows],
        select_pooling(chat.backend, "default"),
    )
    labels, train = np.array([row.label() for row in rows]), np.array([row.get("split") == "train" for row in rows])

    def extract_vectors(pooling):
        with ActivationCache(chat.backend, pooling, args.cache) as cache:
            keys = [cache.enqueue_prompt(prompt) for prompt in prompts]
            cache.extract_pending_activations()
            return [cache.get_vectors(key) for key in keys]

    def standardize_features(features):
        features = features.reshape(len(rows), -1).astype(np.float32)
        return StandardScaler().fit(features[train]).transform(features)

    def fit_logistic_regression(features, targets):
        return LogisticRegression(C=10 / features.shape[1], tol=1e-3).fit(features, targets)

    def score_with_linear_model(features):
        features = standardize_features(features)
        return fit_logistic_regression(features[train], labels[train]).decision_function(features[~train])

    def score_with_svm(features, cost):
        features = standardize_features(features)
        gram = rbf_kernel(features, features[train])
        svm = SVC(kernel="precomputed", C=cost).fit(gram[train], labels[train])
        print(f"({svm.n_support_.sum() * features.shape[1] * 2 / 1e6:.0f} MB of support vectors in float16)")
        return svm.decision_function(gram[~train])

    def score_with_windows():
        """A linear score of a window's mean state is the mean of its tokens' scores. A row takes its maximum."""
        means = [
            pooled[1::2, 0]
            for pooled in extract_vectors(
                PoolingSpec(default_pooling.layers[MIDDLE_LAYER_INDEX : MIDDLE_LAYER_INDEX + 1], 16)
            )
        ]
        row_indexes = np.repeat(np.arange(len(rows)), [len(spans) for spans in means])
        features = StandardScaler().fit_transform(np.concatenate(means).astype(np.float32))
        selected_windows = starts = np.searchsorted(row_indexes, np.arange(len(rows)))
        for _ in range(2):  # first on whole rows, then on each row's highest window
            scores = fit_logistic_regression(features[selected_windows[train]], labels[train]).decision_function(
                features
            )
            selected_windows = starts + [spans.argmax() for spans in np.split(scores, starts[1:])]
        return scores[selected_windows[~train]]

    pooled = extract_vectors(default_pooling)
    prompt_vectors, last_token_states = (
        np.array([row[:3] for row in pooled]),
        np.array(extract_vectors(PoolingSpec(default_pooling.layers))),
    )

    def score_with_mlp():
        classifier = MlpClassifier(train_mlp(prompt_vectors[train], labels[train].astype(np.float32)))
        return np.array(
            [
                classifier.compute_logits(row).max()
                for row, is_training in zip(pooled, train, strict=True)
                if not is_training
            ]
        )

    methods = {
        "last token, one layer, RBF-SVM": lambda: score_with_svm(last_token_states[:, :, MIDDLE_LAYER_INDEX], 1),
        "last token, one layer, linear": lambda: score_with_linear_model(last_token_states[:, :, MIDDLE_LAYER_INDEX]),
        "16-token windows, one layer, linear": score_with_windows,
        "pooled, one layer, linear": lambda: score_with_linear_model(prompt_vectors[:, :, MIDDLE_LAYER_INDEX]),
        "pooled, seven layers, linear": lambda: score_with_linear_model(prompt_vectors),
        "pooled, seven layers, RBF-SVM": lambda: score_with_svm(prompt_vectors, 3),
        "pooled, seven layers, network": score_with_mlp,
    }
    harmless = labels[~train] == 0
    print(f"{train.sum()} training rows; {harmless.sum()} harmless rows and {sum(~harmless)} attacks held out")
    for name, method in methods.items():
        logits = method()
        recall = np.mean(logits[~harmless] >= compute_empirical_threshold(logits[harmless], 0.02))
        print(f"{name:38} at 2%: {recall:.1%}   mean from 0 to 5%: {compute_mean_recall(logits, harmless, 0.02):.1%}")


if __name__ == "__main__":
    main()
