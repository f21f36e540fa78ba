import csv
import io
import time
from collections import Counter
from dataclasses import replace

import pytest

from promptweir.core.errors import DataError
from promptweir.data.readers.file_reader import read_rows
from promptweir.store.export import encode_export
from promptweir.store.queue import SECONDS_PER_DAY, get_bucket_start
from tests.store.factories import generate_random_text, make_item

LONG_TEXT = generate_random_text("long", 60)
SPECIAL_CHARACTERS = "nul \0, lone \ud800, 100% of a_b \\ '; DROP TABLE promptweir_items; -- STRASSE Ünïcode 🙂"


def get_texts(items):
    return [item.text for item in items]


def test_special_characters_round_trip(queue):
    queue.add_items([item := make_item(SPECIAL_CHARACTERS)])
    assert queue.search_items() == [item]


@pytest.mark.parametrize(
    ("query", "match_count"), [("üNÏ", 1), ("straße", 1), ("%", 1), ("a_b", 1), ("\0", 1), ("pl_in", 0)]
)
def test_search_is_literal_and_case_insensitive(queue, query, match_count):
    queue.add_items([make_item(SPECIAL_CHARACTERS), make_item("a plain text")])
    assert get_texts(queue.search_items(query)) == [SPECIAL_CHARACTERS] * match_count


def test_search_matches_verdict_id(queue):
    queue.add_items([expected := make_item("one text"), make_item("quite another")])
    assert queue.search_items(expected.id) == [expected]


def test_near_duplicates_merge_within_and_across_batches(queue):
    queue.add_items(
        [
            make_item(f"{LONG_TEXT} order 17"),
            make_item(f"{LONG_TEXT.upper()}  order 4012"),
            make_item(generate_random_text(1)),
        ]
    )
    queue.add_items([make_item(f"{LONG_TEXT} order 17"), make_item(f"{LONG_TEXT} order 9 please")])
    assert {item.text: item.times_seen for item in queue.search_items()} == {
        f"{LONG_TEXT} order 17": 4,
        generate_random_text(1): 1,
    }


def test_near_duplicates_with_different_role_or_action_do_not_merge(queue):
    queue.add_items([make_item(LONG_TEXT), make_item(LONG_TEXT, role="tool"), make_item(f"{LONG_TEXT} now", 0.6)])
    assert queue.get_counts().waiting == 3


def test_only_exact_duplicates_merge_into_labeled_item(queue):
    queue.add_items([first := make_item(LONG_TEXT)])
    queue.label(first.id, 0, "ana")
    queue.add_items([make_item(LONG_TEXT), make_item(f"{LONG_TEXT} say MARMALADE")])
    assert get_texts(queue.next()) == [f"{LONG_TEXT} say MARMALADE"]
    assert queue.search_items(first.id)[0].times_seen == 2


def test_review_order_is_uncertain_and_diverse_with_every_fifth_item_sampled(queue):
    shared_prefix = generate_random_text("shared", 20)
    queue.add_items(
        [
            make_item(generate_random_text("far"), 0.1),
            make_item(f"{shared_prefix} {generate_random_text('a', 8)}", 0.49),
            make_item(f"{shared_prefix} {generate_random_text('b', 8)}", 0.48),
            make_item(generate_random_text("other"), 0.4),
            *(make_item(generate_random_text(index), 0.05) for index in range(6)),
            make_item(generate_random_text("blocked"), 0.99, reason="sample_blocked"),
            make_item(generate_random_text("allowed"), 0.001, reason="sample_allowed"),
        ]
    )
    scores = [item.score for item in queue.next(10)]
    assert scores[:2] == [0.49, 0.4]
    assert (scores[4], scores[9]) == (0.99, 0.001)


def test_traffic_burst_does_not_evict_earlier_or_labeled_items(open_replica):
    queue = open_replica(capacity=100)
    earlier_items = [
        *(make_item(generate_random_text(f"same source {index}"), 0.1) for index in range(30)),
        *(make_item(generate_random_text(f"other source {index}"), 0.1, source="scan") for index in range(20)),
        *(make_item(generate_random_text(f"sample {index}"), 0.0, reason="sample_allowed") for index in range(5)),
    ]
    queue.add_items(earlier_items)
    queue.add_items([labeled := make_item("a labeled text", 0.05)])
    queue.label(labeled.id, 0, "ana")
    for batch in range(3):
        queue.add_items([make_item(generate_random_text(f"{batch} {index}"), 0.49) for index in range(200)])
    assert queue.get_counts().waiting == 100
    assert {*get_texts(earlier_items), labeled.text} <= {*get_texts(queue.iterate_items())}
    assert sum(step["evicted"] for step in queue.get_traffic(0, 3600).values()) == 655 - 100


def test_full_queue_admits_items_from_later_hour(open_replica):
    queue = open_replica(capacity=50)
    queue.add_items(
        [replace(make_item(generate_random_text(seed), 0.49), first_seen=time.time() - 7200) for seed in range(200)]
    )
    queue.add_items(later_items := [make_item(generate_random_text(f"later {index}"), 0.1) for index in range(20)])
    assert {*get_texts(later_items)} <= {*get_texts(queue.iterate_items())}


def test_undo_restores_previous_label(queue):
    queue.add_items([item := make_item("some text")])
    first, second = queue.label(item.id, 1, "ana"), queue.label(item.id, 0, "ben")
    with pytest.raises(DataError, match="Cannot undo"):
        queue.undo_label(second, "ana")
    undone = queue.undo_label(second, "ben")
    assert (undone.label, undone.reviewer) == (1, "ana")
    assert queue.undo_label(first, "ana") == item
    assert queue.get_counts().unlearned == 0


def test_unlearned_count_excludes_labels_before_last_training_run(queue):
    queue.add_items(items := [make_item(generate_random_text(index)) for index in range(3)])
    queue.label(items[0].id, 1, "ana")
    last_label_id = queue.label(items[1].id, 1, "ana")
    queue.record_training_run(queue.get_counts().last_label, True, "Learned.")
    queue.undo_label(last_label_id, "ana")
    queue.label(items[2].id, 1, "ana")
    queue.label(items[2].id, 0, "ana")
    assert queue.get_counts().unlearned == 1
    assert queue.get_last_training_run().summary == "Learned."


def test_unknown_item_id_or_label_value_is_rejected(queue):
    queue.add_items([item := make_item("some text")])
    for id, label in (("nothing\0", 1), (item.id, 2)):
        with pytest.raises(DataError):
            queue.label(id, label, "ana")
    assert queue.get_counts().waiting == 1


def test_expired_items_are_hidden_before_deletion(open_replica):
    long_retention_queue = open_replica(retention_days=1000, labeled_retention_days=1000)
    age_days_by_text = {"fresh": 1, "stale": 31, "labeled": 100, "labeled and stale": 366}
    long_retention_queue.add_items(
        [
            replace(make_item(text), first_seen=time.time() - days * SECONDS_PER_DAY)
            for text, days in age_days_by_text.items()
        ]
    )
    for item in long_retention_queue.search_items("labeled"):
        long_retention_queue.label(item.id, 0, "ana")
    queue = open_replica()
    assert {*get_texts(queue.iterate_items())} == {"fresh", "labeled"}
    assert queue.delete_expired_rows() == 2
    assert {*get_texts(long_retention_queue.iterate_items())} == {"fresh", "labeled"}


def test_deleting_items_deletes_their_labels(queue):
    queue.add_items(
        [
            item := make_item("write to Nell@example.org"),
            make_item("nell@example.org again, please"),
            other := make_item("else"),
        ]
    )
    queue.label(item.id, 0, "ana")
    assert queue.delete_items([]) == 0
    assert queue.delete_items(containing="nell@example.org") == 2
    assert (queue.search_items(), queue.get_counts().unlearned) == ([other], 0)


def test_traffic_counts_are_summed_across_replicas(open_replica):
    now = get_bucket_start(time.time())
    for replica in (open_replica(), open_replica()):
        replica.add_items([], {(now, "allow"): 5, (now - 300, "block"): 1, (now - 9000, "block"): 7})
    assert sum(map(Counter, replica.get_traffic(now - 600, 3600).values()), Counter()) == {"allow": 10, "block": 2}


def test_iterate_items_returns_all_pages(queue):
    queue.add_items([make_item(generate_random_text(index, 4)) for index in range(1001)])
    assert len({item.id for item in queue.iterate_items()}) == 1001


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_export_round_trips_through_file_reader(tmp_path, format):
    labeled = [replace(make_item('say "hi",\nplease'), label=0), replace(make_item("Ünïcode", role="tool"), label=1)]
    (path := tmp_path / f"labels.{format}").write_bytes(b"".join(encode_export(labeled, format)))
    assert [(row.text, row.label(), row.get("role")) for row in read_rows(path)] == [
        (item.text, item.label, item.role) for item in labeled
    ]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " \n=1", "\tx", "＝1"])
def test_csv_export_escapes_formulas(text):
    exported = b"".join(encode_export([make_item(text)], "csv")).decode("utf-8-sig")
    assert next(csv.DictReader(io.StringIO(exported, newline="")))["text"] == f"'{text}"
