"""Training a model version from the queue. Only reviewers' labels are used, never the guard's own verdicts."""

from collections.abc import Iterator
from pathlib import Path

from promptweir.core.errors import PromptweirError
from promptweir.core.messages import Part
from promptweir.core.settings import Settings
from promptweir.learn.adapt import LearningResult, learn_examples_under_lock, validate_example_count
from promptweir.learn.lessons import Example, load_labeled_features
from promptweir.learn.model_registry import ModelRegistry
from promptweir.screen.guard import Guard
from promptweir.screen.models.loader import ScreenModel
from promptweir.store.prioritization import compute_uncertainty
from promptweir.store.queue import ReviewQueue


def learn_from_queue(
    queue: ReviewQueue,
    output_directory: Path,
    settings: Settings,
    *,
    base_model: Path | None = None,
    min_new_labels: int = 0,
) -> LearningResult | None:
    """Train on every labeled item in `queue`, and add the resulting version to `output_directory`.

    Returns None if fewer than `min_new_labels` items were labeled since the last run, for example because another
    replica has just trained on them.
    """
    registry = ModelRegistry(output_directory)
    with registry.acquire_lock():
        counts = queue.get_counts()
        if counts.unlearned < min_new_labels:
            return None
        return _train_and_record_run(queue, _list_examples(queue), registry, settings, base_model, counts.last_label)


def unlearn_retracted_labels(queue: ReviewQueue, output_directory: Path, settings: Settings) -> LearningResult | None:
    """If labels of the current version were undone or reversed, add a version without them. It learns no new label."""
    if (last_retraction_id := queue.get_last_retraction_id()) is None:
        return None
    registry = ModelRegistry(output_directory)
    if not output_directory.exists():  # no version exists, and no first one is being trained
        queue.delete_retractions(last_retraction_id)
        return None
    result = None
    with registry.acquire_lock():
        if registry.exists and queue.get_last_retraction_id() is not None:
            stored_features = load_labeled_features(ScreenModel(output_directory)).values()
            learned_labels = {
                (label.digest, label.is_attack)
                for features in stored_features
                for label in features.labels
                if label.from_queue
            }
            examples = [
                example for example in _list_examples(queue) if (example.digest, example.attack) in learned_labels
            ]
            if len(examples) < len(learned_labels):
                last_label_id = last_run.last_label if (last_run := queue.get_last_training_run()) else 0
                result = _train_and_record_run(queue, examples, registry, settings, None, last_label_id)
        queue.delete_retractions(last_retraction_id)
    return result


def _list_examples(queue: ReviewQueue) -> list[Example]:
    return [
        Example([Part(item.text, item.role)], item.label == 1, f"item {item.id}") for item in queue.list_labeled_items()
    ]


def _train_and_record_run(
    queue: ReviewQueue,
    examples: list[Example],
    registry: ModelRegistry,
    settings: Settings,
    base_model: Path | None,
    last_label_id: int,
) -> LearningResult:
    try:
        result = learn_examples_under_lock(
            validate_example_count(examples), registry, settings, base_model, from_queue=True
        )
    except PromptweirError as error:
        # Without this record, the service would retry the same labels indefinitely.
        queue.record_training_run(last_label_id, False, str(error))
        raise
    queue.record_training_run(last_label_id, result.version is not None, result.summary)
    return result


def rescore_pending_items(queue: ReviewQueue, guard: Guard) -> Iterator[str]:
    """Update the priority of each uncertain pending item from its score under `guard`. Its verdict is unchanged.

    Yields each item's id after its update, so that the caller can stop early.
    """
    for item in queue.iterate_items("waiting"):
        if item.reason != "unsure" or item.model_version == guard.model_version:
            continue
        verdict = guard.check_many([item.text], role=item.role)[0]
        queue.update_pending_item(item.id, priority=compute_uncertainty(verdict.score))
        yield item.id
