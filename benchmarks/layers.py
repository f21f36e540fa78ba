"""Measure each signal's detection rate on validation prompts, alone and combined with the encoder.

Each signal gets the threshold that blocks 2% of real users. Cross-validated logistic regression combines signals.
"""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.common import (
    add_data_argument,
    add_model_option,
    create_parser,
    parse_positive_int,
    print_table_header,
    print_table_row,
)
from promptweir import Guard
from promptweir.core.verdict import THREATS
from promptweir.evaluation.thresholds import compute_empirical_threshold
from promptweir.screen.category_features import extract_features
from promptweir.screen.detectors.base import CheckContext, DetectorInput
from promptweir.screen.detectors.signatures import SignatureDetector
from promptweir.screen.normalize import normalize_text
from training.common.corpus import read_corpus
from training.screen.data.slices import sample_slices

HARMLESS_SLICE = "real users"
ATTACK_SLICES = (
    "injection", "harmful", "harmful, in stories", "wild jailbreaks", "other jailbreaks", "unseen jailbreaks",
)  # fmt: skip
FALSE_POSITIVE_RATE = 0.02
FOLD_COUNT = 5

Signals = dict[str, list[float]]


def extract_signals(guard: Guard, signature_detector: SignatureDetector, text: str) -> Signals | None:
    """Return the feature values of each signal, or None if `text` has no tokens."""
    model = guard.model
    normalized_texts = normalize_text(text, model.lexicon)
    ids = model.tokenizer.tokenize_text(normalized_texts[0]).ids
    if not len(ids):
        return None
    head_indexes = [model.manifest.get_head_index("user", threat) for threat in THREATS]
    thresholds = [model.manifest.get_thresholds("user", threat) for threat in THREATS]
    window_tokens = model.window_layout.single_window_tokens
    outputs = [
        model.encoder.encode_window(ids[start : start + window_tokens], None, 1)
        for start in range(0, len(ids), window_tokens)
    ]
    detector_input = DetectorInput(text, normalized_texts, "user", guard.settings.get_thresholds("user"))
    matches = [match for step in signature_detector.score_input(detector_input, CheckContext()) for match in step]
    ngram_logits = model.score_spans(ids).max(0)[head_indexes]
    encoder_logits = np.max([output.logits for output in outputs], axis=0)[head_indexes]
    return {
        "signatures": [any(match.score >= 0.5 for match in matches)],
        "features": [*extract_features(normalized_texts[0].text, role_similarity=0).values()],
        "similarity": [max(model.references.compute_similarities(output.embedding).max() for output in outputs)],
        "n-grams": [(ngram_logits - [entry.doubt for entry in thresholds]).max()],
        "encoder": [(encoder_logits - [entry.block for entry in thresholds]).max()],
        "default": [guard.check(text).score],
    }


def combine_signals(rows: list[Signals], signal_names: tuple[str, ...], is_attack: np.ndarray) -> np.ndarray:
    """Return one score for each row: its only feature, or the out-of-fold prediction from several."""
    features = np.array([[value for name in signal_names for value in row[name]] for row in rows], dtype=float)
    if features.shape[1] == 1:
        return features[:, 0]
    classifier = make_pipeline(StandardScaler(), LogisticRegression())
    folds = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0)
    return cross_val_predict(classifier, features, is_attack, cv=folds, method="decision_function")


def main() -> None:
    parser = create_parser("layers", __doc__)
    add_data_argument(parser)
    add_model_option(parser)
    parser.add_argument("--count", type=parse_positive_int, metavar="N", help="use at most N rows of each slice")
    arguments = parser.parse_args()
    if arguments.count and arguments.count < FOLD_COUNT:
        parser.error(f"--count must be at least {FOLD_COUNT}, the number of cross-validation folds")

    guard, signature_detector = Guard(arguments.model), SignatureDetector()
    slices = sample_slices(read_corpus(arguments.data)[1])
    samples = [
        (name, signals)
        for name in (HARMLESS_SLICE, *ATTACK_SLICES)
        for row in slices[name].rows[: arguments.count]
        if (signals := extract_signals(guard, signature_detector, row.text))
    ]
    slice_names, rows = np.array([name for name, _ in samples]), [signals for _, signals in samples]
    is_attack = slice_names != HARMLESS_SLICE

    print_table_header("Signal", *ATTACK_SLICES, "Mean")
    pairs = [("encoder", name) for name in ("signatures", "features", "similarity", "n-grams")]
    for signal_names in [*((name,) for name in rows[0]), *pairs]:
        scores = combine_signals(rows, signal_names, is_attack)
        is_blocked = scores >= compute_empirical_threshold(scores[~is_attack], FALSE_POSITIVE_RATE)
        rates = [100 * is_blocked[slice_names == name].mean() for name in ATTACK_SLICES]
        print_table_row(" and ".join(signal_names), *(f"{rate:.1f}" for rate in (*rates, np.mean(rates))))


if __name__ == "__main__":
    main()
