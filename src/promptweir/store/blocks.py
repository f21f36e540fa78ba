"""Block records, which resolve the id of a block or a redaction to its item and to the verdict as it was given."""

import re
from collections.abc import Iterable
from dataclasses import replace

from sqlalchemy import ColumnElement, Connection, bindparam, delete, exists, func, insert, select, update

from promptweir.store.item_rows import ColumnValues, deserialize_item
from promptweir.store.items import ReviewItem
from promptweir.store.tables import blocks, items

_VERDICT_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{24}(?![0-9a-f])")
_VERDICT_COLUMNS = ("verdict_id", "last_blocked", "source", "policy", "score", "category", "model_version", "evidence")


def extract_verdict_id(query: str) -> str | None:
    """Return the verdict id in `query`, which can be a whole block message."""
    match = _VERDICT_ID.search(query.lower())
    return match[0] if match else None


def insert_blocks(connection: Connection, rows: Iterable[tuple[str, ColumnValues]], max_blocks: int) -> int:
    """Store each (item id, row) that is a block. Delete the oldest beyond `max_blocks`, and return their count."""
    records = [
        {"item": item_id, **{name: row[name] for name in _VERDICT_COLUMNS}}
        for item_id, row in rows
        if row["verdict_id"]
    ]
    if not records:
        return 0
    connection.execute(insert(blocks), records)
    connection.execute(
        update(items)
        .where(items.c.id == bindparam("item_id"), items.c.last_blocked < bindparam("timestamp"))
        .values(last_blocked=bindparam("timestamp")),
        [{"item_id": record["item"], "timestamp": record["last_blocked"]} for record in records],
    )
    last_sequence = connection.execute(select(func.max(blocks.c.sequence))).scalar_one()
    statement = delete(blocks).where(blocks.c.sequence <= last_sequence - max_blocks).returning(blocks.c.item)
    if item_ids := connection.scalars(statement).all():
        delete_unreferenced_items(connection, items.c.id.in_(set(item_ids)))
    return len(item_ids)


def delete_unreferenced_items(connection: Connection, condition: ColumnElement[bool]) -> None:
    """Delete the items that match `condition` and are not queued, labeled or referred to by a block record."""
    has_block = exists().where(blocks.c.item == items.c.id)
    connection.execute(delete(items).where(condition, ~items.c.is_queued, items.c.label.is_(None), ~has_block))


def find_blocked_items(connection: Connection, verdict_id: str, min_timestamp: float) -> list[ReviewItem]:
    """Return the items blocked under `verdict_id`. Their verdict fields are those of that block."""
    statement = select(blocks).where(blocks.c.verdict_id == verdict_id, blocks.c.last_blocked > min_timestamp)
    record_by_item = {record.item: record for record in connection.execute(statement.order_by(blocks.c.sequence))}
    return [
        replace(
            deserialize_item(connection.execute(select(items).filter_by(id=item_id)).one()),
            action="block",
            **{name: getattr(record, name) for name in _VERDICT_COLUMNS},
        )
        for item_id, record in record_by_item.items()
    ]
