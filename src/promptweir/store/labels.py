"""The label history of an item. Each function runs in the caller's write transaction."""

import time

from sqlalchemy import Connection, insert, select, update

from promptweir.core.errors import DataError
from promptweir.store.item_rows import deserialize_item
from promptweir.store.items import LABEL_NAMES, ReviewItem
from promptweir.store.tables import items, labels, retractions


class LabelConflictError(DataError):
    """The item has an opposite label from another reviewer, which this reviewer has not seen."""

    def __init__(self, item: ReviewItem) -> None:
        assert item.label is not None
        super().__init__(f"Not saved: {item.reviewer} has labeled this text {LABEL_NAMES[item.label]}.")
        self.item = item


def load_item(connection: Connection, item_id: str) -> ReviewItem:
    return deserialize_item(connection.execute(select(items).filter_by(id=item_id)).one())


def insert_label(connection: Connection, item_id: str, label: int, reviewer: str, seen_labeled_at: float | None) -> int:
    """Return the label's id. See `ReviewQueue.label` for `seen_labeled_at`."""
    if label not in (0, 1):
        raise DataError("label must be 1 (attack) or 0 (harmless).")
    if not (item := load_item(connection, item_id)).text:
        raise DataError("This block has no stored text to label.")
    is_unseen = seen_labeled_at is not None and item.labeled_at != seen_labeled_at and item.reviewer != reviewer
    if is_unseen and item.label not in (None, label):
        raise LabelConflictError(item)
    statement = insert(labels).values(item=item_id, label=int(label), reviewer=reviewer, at=time.time())
    label_id: int = connection.execute(statement.returning(labels.c.id)).scalar_one()
    apply_latest_label(connection, item_id)
    return label_id


def apply_latest_label(connection: Connection, item_id: str) -> None:
    """Copy the latest label to the item. If that removes or reverses a label, record a retraction."""
    previous_label = connection.scalar(select(items.c.label).filter_by(id=item_id))
    latest = select(*labels.c["label", "reviewer", "at"]).filter_by(item=item_id).order_by(labels.c.id.desc()).limit(1)
    label, reviewer, timestamp = connection.execute(latest).first() or (None, None, None)
    connection.execute(update(items).filter_by(id=item_id).values(label=label, reviewer=reviewer, labeled_at=timestamp))
    if previous_label not in (None, label):
        connection.execute(insert(retractions).values(at=time.time()))
