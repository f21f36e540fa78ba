import time
from dataclasses import replace

import pytest

from promptweir import Verdict
from promptweir.core.allowlist import compute_text_digest
from promptweir.core.errors import DataError
from promptweir.store.items import sample_review_item
from promptweir.store.labels import LabelConflictError
from promptweir.store.queue import SECONDS_PER_DAY
from promptweir.store.recorder import VerdictRecorder
from tests.store.factories import generate_random_text, make_item, make_verdict

LONG_TEXT = generate_random_text("long", 60)


def record_verdicts(queue, *verdicts, age_days=0):
    timestamp = time.time() - age_days * SECONDS_PER_DAY
    items = [sample_review_item(verdict, queue.settings, "test") for verdict in verdicts]
    queue.add_items([replace(item, first_seen=timestamp, last_blocked=timestamp) for item in items])
    return verdicts


def test_every_block_id_resolves_to_matching_text_and_verdict(open_replica):
    queue = open_replica(capacity=10, sample_blocked=0)
    verdicts = [
        make_verdict(LONG_TEXT, 0.74),
        replace(make_verdict(LONG_TEXT, 0.6), policy="support"),
        *(make_verdict(f"{LONG_TEXT} please", 0.7) for _ in range(2)),
        make_verdict("a confident block", 0.99),
        *(make_verdict(generate_random_text(seed), 0.6) for seed in range(30)),
    ]
    record_verdicts(queue, *verdicts[:3])
    record_verdicts(queue, *verdicts[3:])
    assert queue.get_counts().waiting == len(queue.next()) == 10
    for verdict in verdicts:
        (item,) = queue.search_items(f"Blocked (id {verdict.id.upper()}).", "attack")
        expected = (verdict.parts[0].text, verdict.score, verdict.policy, verdict.evidence[0].reason)
        assert (item.text, item.score, item.policy, item.evidence[0]["reason"]) == expected
    queue.label(verdicts[3].id, 0, "ana")
    assert [*queue.get_allowlist_entries()] == [compute_text_digest(f"{LONG_TEXT} please", "user")]


def test_retention_period_applies_per_block(open_replica):
    queue = open_replica()
    (expired,) = record_verdicts(open_replica(retention_days=100), make_verdict("some text", 0.9), age_days=40)
    (retry,) = record_verdicts(open_replica(retention_days=100), make_verdict("some text", 0.9), age_days=20)
    (other,) = record_verdicts(queue, make_verdict("another text", 0.9), age_days=40)
    assert queue.delete_expired_rows() == 1 and not queue.find_items(other.id)
    assert [item.id for item in queue.find_items(retry.id)] == [expired.id]
    assert queue.delete_items([retry.id]) == 1 and not queue.search_items()


def test_search_reports_blocks_dropped_beyond_limit(open_replica):
    queue = open_replica(max_blocks=3, sample_blocked=0)
    assert "dropped" not in queue.describe_missing_id("0" * 24) and queue.describe_missing_id("some text") is None
    verdicts = record_verdicts(queue, *(make_verdict(generate_random_text(seed), 0.99) for seed in range(5)))
    assert [len(queue.find_items(verdict.id)) for verdict in verdicts] == [0, 0, 1, 1, 1]
    assert len(queue.search_items()) == 3 and "the 2 blocks that were dropped" in queue.describe_missing_id(
        verdicts[0].id
    )


def test_block_without_text_resolves_to_its_cause(queue):
    verdicts = record_verdicts(
        queue, Verdict.from_error("Too long.", "test"), Verdict.from_error("Overloaded.", "test")
    )
    assert [queue.find_items(verdict.id)[0].evidence[0]["reason"] for verdict in verdicts] == [
        "Too long.",
        "Overloaded.",
    ]
    assert not queue.search_items() and not queue.next()
    with pytest.raises(DataError, match="no stored text"):
        queue.label(verdicts[0].id, 0, "ana")


def test_id_with_several_texts_cannot_be_labeled(queue):
    with VerdictRecorder(queue) as recorder:
        for text in ("one result", "another page"):
            recorder.record_block(replace(make_verdict(text, 0.9, role="tool"), id="a" * 24))
    assert [item.text for item in queue.find_items("a" * 24)] == ["one result", "another page"]
    with pytest.raises(DataError, match="2 texts"):
        queue.label("a" * 24, 0, "ana")


def test_label_on_excerpt_allows_only_its_complete_text(open_replica):
    queue = open_replica(max_text_chars=200)
    verdicts = record_verdicts(queue, *(make_verdict(LONG_TEXT + suffix, 0.9) for suffix in (" one", " two")))
    queue.label(verdicts[0].id, 0, "ana")
    queue.label(verdicts[1].id, 1, "ana")
    assert [*queue.get_allowlist_entries()] == [compute_text_digest(f"{LONG_TEXT} one", "user")]
    assert [item.label for item in queue.list_labeled_items()] == [1]  # equal excerpts would conflict in training


def test_label_conflict_requires_unseen_opposite_label(queue):
    queue.add_items([item := make_item("some text")])
    queue.label(item.id, 1, "ben", seen_labeled_at=0)
    queue.label(item.id, 1, "eva", seen_labeled_at=0)
    with pytest.raises(LabelConflictError, match="eva has labeled this text attack") as raised:
        queue.label(item.id, 0, "ana", seen_labeled_at=0)
    assert queue.get_last_retraction_id() is None
    queue.label(item.id, 0, "ana", seen_labeled_at=raised.value.item.labeled_at)
    assert queue.get_counts().harmless == 1 and queue.get_last_retraction_id() is not None
