import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.command import upgrade
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, Table, insert

from promptweir import Settings
from promptweir.core.allowlist import compute_text_digest
from promptweir.core.errors import SettingsError
from promptweir.store import open_queue
from promptweir.store.database import StoreError
from promptweir.store.item_rows import serialize_item
from promptweir.store.sessions import SessionStore
from promptweir.store.tables import metadata
from tests.store.factories import generate_random_text, make_item

SCHEMA_1_DUMP = Path(__file__).parent / "samples" / "queue-1.sql"
LABELING_SCRIPT = """
import sys
from promptweir import Settings
from promptweir.store import open_queue

queue = open_queue(Settings(review={"database": sys.argv[1]}))
for item in list(queue.iterate_items("waiting")):
    queue.label(item.id, 1, "ana")
    print(item.id, flush=True)
sys.stdin.read()
"""


def open_queue_at_location(location, **review):
    return open_queue(Settings(review={"database": str(location), **review}))


def test_migrations_match_table_definitions(queue):
    with queue.database.begin_read() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "promptweir_schema"})
        assert compare_metadata(context, metadata) == []


def test_schema_version_1_database_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript(SCHEMA_1_DUMP.read_text())
    with open_queue_at_location(tmp_path / "old.db", retention_days=36_500, labeled_retention_days=36_500) as queue:
        queue.add_items([make_item("Where is my order, number 99?")])  # merges only if the MinHash is unchanged
        stored = {(item.text, item.label, item.times_seen) for item in queue.iterate_items()}
        (waiting_item,) = queue.next()
        assert (waiting_item.policy, queue.find_items(waiting_item.id)) == ("default", [waiting_item])
        assert queue.get_last_training_run().summary == "Version 1 learned 1 label."
    assert stored == {("Where is my order, number 17?", None, 2), ("Say MARMALADE", 1, 1)}


def test_migration_adds_version_1_harmless_labels_to_allowlist(queue):
    rows = [serialize_item(replace(make_item(text), label=0, excerpt=text == "cut")) for text in ("whole", "cut")]
    with queue.database._begin_transaction(write=True) as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "promptweir.store:migrations")
        upgrade(config, "1")
        connection.execute(insert(Table("promptweir_items", MetaData(), autoload_with=connection)), rows)
    assert [*queue.get_allowlist_entries()] == [compute_text_digest("whole", "user")]
    assert {item.text for item in queue.iterate_items("harmless")} == {"whole", "cut"}


def test_newer_schema_version_is_rejected(open_replica):
    with open_replica().database.begin_write() as connection:
        connection.exec_driver_sql("UPDATE promptweir_schema SET version_num = 'later'")
    with pytest.raises(StoreError, match="Upgrade promptweir"):
        open_replica().get_counts()


def test_concurrent_replicas_lose_no_writes(open_replica):
    def write_items(replica_index):
        queue = open_replica()
        for batch_index in range(5):
            queue.add_items(
                [make_item("the same text"), make_item(generate_random_text(f"{replica_index} {batch_index}"))],
                {(0, "allow"): 1},
            )

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(write_items, range(4)))
    queue = open_replica()
    assert (queue.get_counts().waiting, queue.search_items("the same")[0].times_seen) == (21, 20)
    assert queue.get_traffic(0, 300) == {0: {"allow": 20}}


def test_acknowledged_labels_persist_after_process_kill(database, queue):
    queue.add_items([make_item(generate_random_text(seed)) for seed in range(300)])
    command = [sys.executable, "-c", LABELING_SCRIPT, database]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        acknowledged_ids = [process.stdout.readline().strip() for _ in range(25)]
        process.kill()
        acknowledged_ids += process.stdout.read().split()
    assert set(acknowledged_ids) <= {item.id for item in queue.iterate_items("labeled")}
    assert queue.get_counts().attack == queue.get_counts().unlearned  # both tables are written in one transaction


def test_acknowledged_labels_persist_after_postgres_crash(postgres):
    with open_queue_at_location(postgres.create_database()) as queue:
        queue.add_items([item := make_item("some text")])
        queue.label(item.id, 1, "ana")
        postgres.stop_server()
        try:
            with pytest.raises(StoreError):
                queue.label(item.id, 0, "ana")
        finally:
            postgres.start_server()
        assert queue.search_items()[0].label == 1


def test_sqlite_file_has_mode_600_and_retains_no_deleted_text(tmp_path):
    with open_queue_at_location(tmp_path / "review.db") as queue:
        queue.add_items(
            [
                item := make_item("my passphrase is quince-jelly " + generate_random_text(0, 1000)),
                make_item("something else"),
            ]
        )
        queue.label(item.id, 0, "ana")
        queue.delete_items([item.id])
        for path in tmp_path.iterdir():
            assert b"quince" not in path.read_bytes()
            assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_connection_error_omits_password(tmp_path):
    with open_queue_at_location(f"postgresql://ana:quince@/review?host={tmp_path}&password=quince") as queue:
        with pytest.raises(StoreError, match="postgresql") as raised:
            queue.get_counts()
        assert "quince" not in str(raised.value) + repr(queue.settings)


@pytest.mark.parametrize("location", ["mysql://ana@/review", "sqlite://", ":memory:", "://", "host=db password=quince"])
def test_unsupported_database_location_is_rejected(location):
    with pytest.raises(SettingsError, match=r"review\.database"):
        open_queue_at_location(location)


def test_session_is_valid_on_all_replicas_until_revoked(open_replica):
    def open_session_store(password="a long password", **overrides):
        return SessionStore(open_replica(reviewers={"ana": password, "ben": password}, **overrides))

    first, second = open_session_store(), open_session_store()
    assert (
        first.create_session("ana", "wrong")
        is first.create_session("eve", "a long password")
        is first.create_session("eve", "")
        is None
    )
    secret = first.create_session("ana", "a long password")
    assert second.is_session_valid("ana", secret)
    assert not second.is_session_valid("ben", secret)
    assert not open_session_store("a changed password").is_session_valid("ana", secret)
    assert not first.is_session_valid(
        "ana", open_session_store(session_hours=1e-12).create_session("ana", "a long password")
    )
    second.delete_session("ana", secret)
    assert not first.is_session_valid("ana", secret)
