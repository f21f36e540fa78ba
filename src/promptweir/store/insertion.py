"""Inserts a batch of items: deduplication, eviction and block records."""

from collections import Counter
from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, insert, select, update

from promptweir.core.settings.review import ReviewSettings
from promptweir.store.blocks import delete_unreferenced_items, insert_blocks
from promptweir.store.deduplication import partition_duplicates
from promptweir.store.eviction import select_evicted_ids
from promptweir.store.item_rows import ColumnValues
from promptweir.store.tables import IS_WAITING, items


def insert_rows(connection: Connection, rows: Sequence[ColumnValues], settings: ReviewSettings) -> Counter[str]:
    """Return the number of items evicted from the queue and of block records deleted, by traffic outcome."""
    columns = items.c["id", "source", "reason", "first_seen", "priority", "role", "action", "sketch"]
    pending_rows = [row._asdict() for row in connection.execute(select(*columns).where(IS_WAITING))]
    exact_matches = select(items.c.digest, items.c.id).where(items.c.digest.in_([row["digest"] for row in rows]))
    id_by_digest = {row.digest: row.id for row in connection.execute(exact_matches)}
    unique_rows, duplicates = partition_duplicates(rows, pending_rows, id_by_digest)
    queued_rows = pending_rows + [row for row in unique_rows if row["is_queued"]]
    evicted_ids = select_evicted_ids(queued_rows, len(queued_rows) - settings.capacity)

    id_by_digest |= {row["digest"]: row["id"] for row in unique_rows}
    for _, row in duplicates:
        # A blocked near-duplicate also gets an unqueued item, because a label must apply to its exact text.
        if row["verdict_id"] and row["digest"] not in id_by_digest:
            id_by_digest[row["digest"]] = row["id"]
            unique_rows.append(row | {"is_queued": False})
    if unique_rows:
        connection.execute(insert(items), [row | {"times_seen": max(1, row["times_seen"])} for row in unique_rows])
    if duplicates:
        connection.execute(
            update(items)
            .where(items.c.id == bindparam("original_id"))
            .values(times_seen=items.c.times_seen + bindparam("increment"), last_seen=bindparam("timestamp")),
            [
                {"original_id": original_id, "increment": row["times_seen"], "timestamp": row["last_seen"]}
                for original_id, row in duplicates
            ],
        )
    stored_rows = ((id_by_digest[row["digest"]], row) for row in rows if row["digest"] in id_by_digest)
    deleted_block_count = insert_blocks(connection, stored_rows, settings.max_blocks)
    if evicted_ids:
        connection.execute(update(items).where(items.c.id.in_(evicted_ids)).values(is_queued=False))
        delete_unreferenced_items(connection, items.c.id.in_(evicted_ids))
    return +Counter(evicted=len(evicted_ids), dropped_blocks=deleted_block_count)
