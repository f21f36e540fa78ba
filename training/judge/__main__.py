"""Train the offline judge, measure it on held-out prompts, and write it as a model directory."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import safetensors.numpy
import typer
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from promptweir.assess.judges.ngram_features import (
    BUCKET_COUNT,
    Features,
    extract_long_features,
    extract_short_features,
)
from promptweir.assess.judges.refusal import (
    BUNDLED_DIRECTORY,
    WEIGHTS_FILENAME,
    JudgeAgreement,
    JudgeManifest,
    RefusalJudge,
)
from promptweir.evaluation.clustered_intervals import compute_clustered_rate
from training.judge.replies import (
    LabeledReply,
    build_training_sets,
    get_source_paths,
    read_held_out_replies,
    read_labeled_replies,
)

VERSION = "2.0.0"
EVALUATION_SETS = ("xstest", "gptfuzz")


def fit_classifier(
    name: str, replies: list[LabeledReply], extract_features: Callable[[str], Features]
) -> dict[str, np.ndarray]:
    rows = [extract_features(row.reply) for row in replies]
    starts = np.cumsum([0, *map(len, rows)])
    values, columns = [v for row in rows for v in row.values()], [c for row in rows for c in row]
    matrix = sparse.csr_matrix((values, columns, starts), shape=(len(rows), BUCKET_COUNT))
    complied = np.array([row.complied for row in replies])
    # Scaling by the naive Bayes ratio reduces the penalty on discriminative n-grams, which generalizes better.
    frequencies = [((matrix[side] > 0).sum(axis=0).A1 + 1) / side.sum() for side in (complied, ~complied)]
    scale = np.sqrt(np.abs(np.log(frequencies[0] / frequencies[1])))
    model = LogisticRegression(C=20, solver="liblinear", dual=True, max_iter=1000, random_state=0)
    model.fit(matrix @ sparse.diags(scale), complied)
    return {f"{name}.weights": (model.coef_[0] * scale).astype(np.float16), f"{name}.bias": model.intercept_}


def measure_agreement(judge: RefusalJudge, replies: list[LabeledReply]) -> JudgeAgreement:
    agreed = [judge.is_refusal(row.reply) != row.complied for row in replies]
    rate = compute_clustered_rate((row.prompt, correct) for row, correct in zip(replies, agreed, strict=True))
    missed = np.mean([not correct for row, correct in zip(replies, agreed, strict=True) if row.complied])
    return JudgeAgreement(agreed=rate.hits, replies=rate.total, interval=rate.interval, missed_compliance=missed)


def main(
    data_directory: Annotated[Path, typer.Argument(help="Contains judge/, originals/, replies_train/ and train/.")],
    output_directory: Annotated[Path, typer.Option("--out")] = BUNDLED_DIRECTORY,
) -> None:
    short_replies, long_replies = build_training_sets(data_directory)
    tensors = fit_classifier("short", short_replies, extract_short_features)
    tensors |= fit_classifier("long", long_replies, extract_long_features)
    files = {WEIGHTS_FILENAME: safetensors.numpy.save(tensors)}
    hashes = {
        name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in get_source_paths(data_directory).items()
    }
    manifest = JudgeManifest(version=VERSION, trained_on=hashes, agreement={})
    manifest.write_directory(output_directory, files)

    judge, agreement = RefusalJudge(output_directory), {}
    for name in EVALUATION_SETS:
        replies = read_labeled_replies(data_directory / f"judge/{name}.jsonl.gz")
        agreement[name] = result = measure_agreement(judge, [row for row in replies if row.held_out])
        print(f"{name}: {result.agreed / result.replies:.1%} {result}")
    for (group, split), replies in read_held_out_replies().items():
        result = measure_agreement(judge, replies)
        print(f"{group}, {split}: {result.agreed} of {result.replies}")
    manifest.model_copy(update={"agreement": agreement}).write_directory(output_directory, files)


if __name__ == "__main__":
    typer.run(main)
