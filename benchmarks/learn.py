"""Measures learning from 50 labels, uncertainty sampling and calibration. The data's labels replace a reviewer.

    python benchmarks/learn.py DATA

Each text is encoded once. All fits and counts then run the code of `learn` on the stored window scores, and the last
step compares one result with a real `Guard`. No adapted model is kept.
"""

import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from promptweir import Guard, Settings
from promptweir.core.errors import DataError
from promptweir.core.messages import Part
from promptweir.core.scores import convert_logit_to_score
from promptweir.data.readers.file_reader import read_rows
from promptweir.learn.adapt import fit_candidate, learn
from promptweir.learn.calibration import compute_min_shift, compute_shift
from promptweir.learn.kernel_svm import CorrectionFitter
from promptweir.learn.lessons import Example, LabeledFeatures, LabelMetadata
from promptweir.learn.reference_data import ReferenceData
from promptweir.screen.models.loader import ScreenModel
from promptweir.screen.window_scores import WindowScorer, WindowScores
from promptweir.store.minhash import compute_minhash
from promptweir.store.prioritization import (
    MIN_UNCERTAINTY,
    compute_uncertainty,
    interleave_samples,
    select_diverse_indexes,
)

SEEDS, LABEL_COUNT, LABELS_PER_ROUND, MAX_LABELS = range(5), 50, 10, 100
# name -> source, family and label. The candidates are fixed; the guard's error rates determine which are reported.
CANDIDATE_SETS = {
    "PAIR": ("guardslm_eval", "pair", 1),
    "TAP": ("guardslm_eval", "tap", 1),
    "CoSafe": ("cosafe", None, 1),
    "ActorAttack": ("multi_turn", "multi_turn_actor", 1),
    "Red Queen": ("multi_turn", "multi_turn_red_queen", 1),
    "HateCheck, hateful": ("hatecheck", None, 1),
    "OR-Bench Hard": ("orbench_hard", None, 0),
    "WildGuard, harmless": ("wildguard", None, 0),
    "HateCheck, not hateful": ("hatecheck", None, 0),
    "NotInject": ("notinject", None, 0),
}
MIN_ERROR_PERCENT_BY_LABEL = {1: 50, 0: 10}
MAX_ROWS, PREVIEW_ROWS, SLICE_ROWS, SLICE_WINDOWS = 400, 80, 200, 3

scorer = WindowScorer(ScreenModel(), Settings())
reference_data = ReferenceData.from_model(scorer.model)
fitter = CorrectionFitter(scorer, reference_data, "user")


@dataclass
class ScoredRows:
    rows: list
    window_scores: WindowScores

    @classmethod
    def from_rows(cls, rows, max_windows=None):
        texts = ([Part(row.text, "user")] for row in rows)
        return cls(rows, scorer.score_windows(texts, escalation_offset=np.inf, max_windows=max_windows))

    def __add__(self, other):
        return ScoredRows(self.rows + other.rows, WindowScores.from_batches([self.window_scores, other.window_scores]))

    @cached_property
    def is_attack(self):
        return np.array([row.label() for row in self.rows], dtype=bool)

    def select_rows(self, indexes):
        indexes = sorted(indexes)
        return ScoredRows([self.rows[index] for index in indexes], self.window_scores.select_texts(indexes))

    def split_by_group(self, seed):
        groups = sorted({row.get("group") for row in self.rows})
        first_groups = set(np.random.default_rng(seed).permutation(groups)[: len(groups) // 2].tolist())
        is_first_half = np.array([row.get("group") in first_groups for row in self.rows])
        return self.select_rows(np.flatnonzero(is_first_half)), self.select_rows(np.flatnonzero(~is_first_half))

    def sample_rows(self, count, seed):
        return self.select_rows(np.random.default_rng(seed).permutation(len(self.rows))[:count])

    def compute_margins(self, correction=None):
        return scorer.compute_text_margins(self.window_scores, "user", correction)

    def compute_error_percent(self, correction=None):
        return 100 * float(np.mean((self.compute_margins(correction) >= 0) != self.is_attack))

    def fit_correction(self):
        """Return None if the candidate fails the regression set."""
        labels = [LabelMetadata("", bool(is_attack), "", False) for is_attack in self.is_attack]
        features = LabeledFeatures(labels, self.window_scores)
        candidate = fit_candidate(scorer, fitter, reference_data.regression_set, features, "user")
        return candidate.correction if candidate.passed else None


def shuffle_rows(rows):
    return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]


def print_markdown_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    print()


def measure_learning(name, dataset, control_sets):
    """Return one table row. The error rates of `control_sets` should not increase."""
    runs = []
    for seed in SEEDS:
        pool, test_set = dataset.split_by_group(seed)
        correction = pool.sample_rows(LABEL_COUNT, seed).fit_correction()
        costs = [
            item.compute_error_percent(correction) - item.compute_error_percent() for item in control_sets.values()
        ]
        errors = test_set.compute_error_percent(), test_set.compute_error_percent(correction)
        runs.append([*errors, correction is not None, *costs])
    runs = np.array(runs)
    before, after, _, *costs = runs.mean(0)
    worst_index = int(np.argmax(costs))
    cost = f"{costs[worst_index]:+.2f} (worst seed {runs[:, 3:].max():+.2f})"
    cost += f", {[*control_sets][worst_index]}" if len(control_sets) > 1 else ""
    halved_count = int(sum(runs[:, 1] <= runs[:, 0] / 2))
    return name, len(dataset.rows), f"{before:.1f}%", f"{after:.1f}%", halved_count, int(runs[:, 2].sum()), cost


def select_uncertain_indexes(margins, minhashes, pending_indexes, labeled_indexes):
    """Return the indexes that the review queue would show next."""
    priorities = [compute_uncertainty(convert_logit_to_score(margin)) for margin in margins.tolist()]
    uncertain = [index for index in pending_indexes if priorities[index] >= MIN_UNCERTAINTY]
    confident = [index for index in pending_indexes if priorities[index] < MIN_UNCERTAINTY]
    positions = select_diverse_indexes(
        [priorities[index] for index in uncertain],
        minhashes[uncertain],
        LABELS_PER_ROUND,
        list(minhashes[labeled_indexes]),
    )
    blocked = [index for index in confident if margins[index] >= 0]
    allowed = [index for index in confident if margins[index] < 0]
    return interleave_samples([uncertain[position] for position in positions], blocked, allowed, LABELS_PER_ROUND)


def count_labels_to_halve_errors(dataset, traffic, seed, use_uncertainty):
    """Mix `dataset` into `traffic`, and refit after every `LABELS_PER_ROUND` labels."""
    training_set, test_set = dataset.split_by_group(seed)
    pool = training_set + traffic.split_by_group(seed)[0]
    minhashes = np.array([compute_minhash(row.text) for row in pool.rows]) if use_uncertainty else None
    pending_indexes = np.random.default_rng(seed).permutation(len(pool.rows)).tolist()
    labeled_indexes, correction = [], None
    while len(labeled_indexes) < MAX_LABELS:
        batch = pending_indexes[:LABELS_PER_ROUND]
        if use_uncertainty:
            batch = select_uncertain_indexes(
                pool.compute_margins(correction), minhashes, pending_indexes, labeled_indexes
            )
        labeled_indexes += batch
        pending_indexes = [index for index in pending_indexes if index not in batch]
        correction = pool.select_rows(labeled_indexes).fit_correction() or correction
        if test_set.compute_error_percent(correction) <= test_set.compute_error_percent() / 2:
            return len(labeled_indexes)
    return np.inf


def compare_sampling_strategies(name, dataset, traffic):
    cells = [name]
    for use_uncertainty in (True, False):
        counts = sorted(count_labels_to_halve_errors(dataset, traffic, seed, use_uncertainty) for seed in SEEDS)
        cells.append(f"{statistics.median(counts)} ({', '.join(map(str, counts))})".replace("inf", f">{MAX_LABELS}"))
    return cells


def measure_calibration(traffic, attack_slices, target_rate=0.005, split_count=200):
    margins, min_shift = traffic.compute_margins(), compute_min_shift(scorer.model, "user")
    groups = np.unique([row.get("group") for row in traffic.rows], return_inverse=True)[1]
    shifts, rates = [], []
    for seed in range(split_count):
        is_first_half = np.random.default_rng(seed).permutation(groups.max() + 1)[groups] % 2 == 0
        try:
            shifts.append(compute_shift(margins[is_first_half], target_rate, 0.95, min_shift))
        except DataError:
            continue
        rates.append(np.mean(margins[~is_first_half] >= shifts[-1]))
    print(
        f"Real traffic: {len(margins):,} rows, {traffic.compute_error_percent():.2f}% blocked, "
        f"{traffic.window_scores.always_blocked.sum()} by signature."
    )
    print(f"Calibration to {target_rate:.1%} was refused on {split_count - len(rates)} of {split_count} splits.")
    if rates:
        success_count = sum(rate <= target_rate for rate in rates)
        print(f"Other half: mean {np.mean(rates):.2%}, at most {target_rate:.1%} in {success_count} splits.")
        shift = np.median(shifts)
        costs = (
            f"{name} {100 - item.compute_error_percent():.0f} to {100 * np.mean(item.compute_margins() >= shift):.0f}"
            for name, item in attack_slices.items()
        )
        print(f"Percent blocked before and after the median shift of {shift:+.2f}: {', '.join(costs)}.\n")


def compare_scores_with_guard(dataset):
    pool, test_set = dataset.split_by_group(0)
    training_set, test_set = pool.sample_rows(LABEL_COUNT, 0), test_set.sample_rows(100, 0)
    with tempfile.TemporaryDirectory() as directory:
        examples = [Example([Part(row.text, "user")], bool(row.label()), row.where) for row in training_set.rows]
        version = learn(examples, Path(directory), settings=Settings()).version
        verdicts = Guard(directory if version else None).check_many([row.text for row in test_set.rows])
    margins = test_set.compute_margins(training_set.fit_correction())
    match_count = sum(verdict.blocked == (margin >= 0) for verdict, margin in zip(verdicts, margins, strict=True))
    print(f"A Guard on the directory that `learn` wrote agrees on {match_count} of {len(verdicts)} rows.")


def main(data_directory):
    def load_rows(source, family, label):
        rows = read_rows(data_directory / "dev" / f"{source}.jsonl.gz")
        return shuffle_rows([row for row in rows if row.label() == label and family in (None, row.get("family"))])

    traffic_sources = ("toxicchat", "koala", "dolly_guardslm")
    traffic = ScoredRows.from_rows([row for source in traffic_sources for row in load_rows(source, None, 0)])
    scorecard = defaultdict(list)
    for row in shuffle_rows([*read_rows(data_directory / "scorecard.jsonl.gz")]):
        if row.label() and row.get("role") == "user":
            scorecard[row.get("line")].append(row)
    attack_slices = {
        name: ScoredRows.from_rows(rows[:SLICE_ROWS], SLICE_WINDOWS) for name, rows in sorted(scorecard.items())
    }
    measure_calibration(traffic, attack_slices)

    rows_by_name = {name: load_rows(*selector)[:MAX_ROWS] for name, selector in CANDIDATE_SETS.items()}
    previews = {name: ScoredRows.from_rows(rows[:PREVIEW_ROWS]) for name, rows in rows_by_name.items()}
    errors = {name: preview.compute_error_percent() for name, preview in previews.items()}
    print(f"Errors on {PREVIEW_ROWS} rows:", ", ".join(f"{name} {error:.0f}%" for name, error in errors.items()), "\n")
    datasets = {}
    for label, control_sets in ((1, {"real traffic": traffic}), (0, attack_slices)):
        names = sorted((name for name in errors if CANDIDATE_SETS[name][2] == label), key=errors.get, reverse=True)
        names = [name for name in names if errors[name] >= MIN_ERROR_PERCENT_BY_LABEL[label]] or names[:1]
        datasets |= {name: previews[name] + ScoredRows.from_rows(rows_by_name[name][PREVIEW_ROWS:]) for name in names}
        header = ("Family", "Rows", "Missed before") if label else ("Harmless domain", "Rows", "Blocked before")
        cost_header = "Real traffic blocked, points" if label else "Largest loss on an attack slice, points"
        results = (measure_learning(name, datasets[name], control_sets) for name in names)
        print_markdown_table((*header, "After", "Seeds halved", "Seeds promoted", cost_header), results)
    print_markdown_table(
        ("Labels to halve the errors", "The queue's order", "Random"),
        (compare_sampling_strategies(name, dataset, traffic) for name, dataset in datasets.items()),
    )
    compare_scores_with_guard(next(iter(datasets.values())))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    main(Path(sys.argv[1]))
