"""The review queue: items, labels, traffic counts and training runs."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, Self

from sqlalchemy import ColumnElement, Connection, and_, delete, func, insert, or_, select, true, update

from promptweir.core.allowlist import LabeledExpiries
from promptweir.core.errors import DataError
from promptweir.core.settings.review import DEFAULT_DATABASE, ReviewSettings
from promptweir.store.blocks import delete_unreferenced_items, extract_verdict_id, find_blocked_items
from promptweir.store.database import ReviewDatabase
from promptweir.store.insertion import insert_rows
from promptweir.store.item_rows import deserialize_item, normalize_search_text, serialize_item
from promptweir.store.items import ReviewItem
from promptweir.store.labels import apply_latest_label, insert_label, load_item
from promptweir.store.minhash import decode_minhashes
from promptweir.store.prioritization import interleave_samples, select_diverse_indexes
from promptweir.store.tables import IS_WAITING, blocks, items, labels, retractions, runs, sessions, traffic

ItemStatus = Literal["waiting", "labeled", "attack", "harmless", "all"]
_FILTER_BY_STATUS: dict[ItemStatus, ColumnElement[bool]] = {
    "waiting": IS_WAITING,
    "labeled": items.c.label.is_not(None),
    "attack": items.c.label == 1,
    "harmless": items.c.label == 0,
    "all": true(),
}
TRAFFIC_BUCKET_S = 300
SECONDS_PER_DAY = 86_400
_TRAFFIC_RETENTION_DAYS = 400
_RECENT_LABEL_COUNT = 200  # pending items that resemble the latest labeled items are ranked lower
_PAGE_SIZE = 500


class UnknownItemError(DataError):
    """The item or label does not exist, has expired or was deleted."""


@dataclass(frozen=True, slots=True)
class TrainingRun:
    """One attempt to train a model version from the queue. The field names are database columns and JSON keys."""

    at: float
    last_label: int
    promoted: bool
    summary: str


@dataclass(frozen=True, slots=True)
class QueueCounts:
    """Item counts by status. The field names are JSON keys."""

    waiting: int
    attack: int
    harmless: int
    unlearned: int
    """The number of items labeled since the last training run."""
    last_label: int
    """The id of the latest label."""


class ReviewQueue:
    """Stores items and their labels. It is thread-safe, and several processes may share one database."""

    def __init__(self, settings: ReviewSettings) -> None:
        self.settings = settings
        self.database = ReviewDatabase(settings.database or DEFAULT_DATABASE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()

    def add_items(
        self, new_items: Sequence[ReviewItem], traffic_counts: Mapping[tuple[int, str], int] | None = None
    ) -> None:
        """Insert `new_items`, merging duplicates and evicting items beyond `review.capacity`.

        `traffic_counts` maps (bucket start time, outcome) to a verdict count, and is added in the same transaction.
        """
        rows, increments = [*map(serialize_item, new_items)], dict(traffic_counts or {})
        with self.database.begin_write() as connection:
            if rows:
                self._delete_expired_duplicates(connection, [row["digest"] for row in rows])
                for outcome, count in insert_rows(connection, rows, self.settings).items():
                    key = get_bucket_start(time.time()), outcome
                    increments[key] = increments.get(key, 0) + count
            for (start, outcome), count in increments.items():
                statement = update(traffic).filter_by(start=start, outcome=outcome)
                if not connection.execute(statement.values(total=traffic.c.total + count)).rowcount:
                    connection.execute(insert(traffic).values(start=start, outcome=outcome, total=count))

    def next(self, limit: int = 50) -> list[ReviewItem]:
        """Return pending items in review order: uncertain and diverse ones first, with every fifth a random sample."""
        with self.database.begin_read() as connection:
            pending = select(*items.c["id", "reason", "priority", "sketch"]).where(self._build_filter("waiting"))
            pending_rows = connection.execute(pending.order_by(items.c.priority.desc())).all()
            labeled = select(items.c.sketch).where(_FILTER_BY_STATUS["labeled"]).order_by(items.c.labeled_at.desc())
            labeled_minhashes = decode_minhashes(connection.scalars(labeled.limit(_RECENT_LABEL_COUNT)).all())
            uncertain, allowed, blocked = (
                [row for row in pending_rows if row.reason == reason]
                for reason in ("unsure", "sample_allowed", "sample_blocked")
            )
            minhashes = decode_minhashes([row.sketch for row in uncertain])
            indexes = select_diverse_indexes(
                [row.priority for row in uncertain], minhashes, limit, [*labeled_minhashes]
            )
            ids = [
                row.id for row in interleave_samples([uncertain[index] for index in indexes], blocked, allowed, limit)
            ]
            row_by_id = {row.id: row for row in connection.execute(select(items).where(items.c.id.in_(ids)))}
        return [deserialize_item(row_by_id[id]) for id in ids if id in row_by_id]

    def search_items(
        self, query: str = "", status: ItemStatus = "all", *, limit: int = 50, offset: int = 0
    ) -> list[ReviewItem]:
        """Return the items whose text contains `query`, ignoring case, newest first.

        If `query` contains a stored id, return the result of `find_items` instead, whatever `status` is.
        """
        if matches := self.find_items(query):
            return matches[offset : offset + limit]
        newest_first = func.coalesce(items.c.labeled_at, items.c.first_seen).desc()
        statement = select(items).where(self._build_filter(status, query)).order_by(newest_first, items.c.id)
        with self.database.begin_read() as connection:
            return [*map(deserialize_item, connection.execute(statement.limit(limit).offset(offset)))]

    def find_items(self, id: str) -> list[ReviewItem]:
        """Return the texts that were blocked or redacted under the verdict `id`, and the item that has that id."""
        with self.database.begin_read() as connection:
            return self._find_items(connection, id)

    def describe_missing_id(self, query: str) -> str | None:
        """Return why the verdict id in `query` might not be stored, or None if `query` has no id."""
        if extract_verdict_id(query) is None:
            return None
        if not self.settings.store_text:
            return "No text is stored, because review.store_text is false."
        statement = select(func.sum(traffic.c.total)).where(
            traffic.c.outcome == "dropped_blocks", traffic.c.start >= get_bucket_start(self._get_retention_cutoff())
        )
        with self.database.begin_read() as connection:
            dropped_count = int(connection.scalar(statement) or 0)
        message = f"No block of the last {self.settings.retention_days:g} days is stored under this id."
        if dropped_count:
            message += (
                f" It may be among the {dropped_count:,} blocks that were dropped, because they exceeded"
                " review.max_blocks or the database was slow or down."
            )
        return message

    def iterate_items(self, status: ItemStatus = "all", query: str = "") -> Iterator[ReviewItem]:
        """Yield every matching item. Rows are fetched in pages, and no transaction stays open between pages."""
        if matches := self.find_items(query) if query else None:
            yield from matches
            return
        last_id = ""
        while True:
            page = select(items).where(self._build_filter(status, query), items.c.id > last_id).order_by(items.c.id)
            with self.database.begin_read() as connection:
                rows = connection.execute(page.limit(_PAGE_SIZE)).all()
            yield from map(deserialize_item, rows)
            if len(rows) < _PAGE_SIZE:
                return
            last_id = rows[-1].id

    def label(self, id: str, label: int, reviewer: str, *, seen_labeled_at: float | None = None) -> int:
        """Durably store `label`, 1 for an attack or 0 for a harmless text. Returns the label's id for `undo_label`.

        `id` is an item's id, or the id of a verdict with one blocked text. `seen_labeled_at` is the `labeled_at` that
        the reviewer saw, or 0 for no label. If it is given, another reviewer's unseen opposite label raises
        `LabelConflictError`.
        """
        with self.database.begin_write() as connection:
            matches = self._find_items(connection, id)
            item = select_single_item([item for item in matches if item.id == id] or matches)
            return insert_label(connection, item.id, label, reviewer, seen_labeled_at)

    def add_labeled_item(
        self, item: ReviewItem, label: int, reviewer: str, *, seen_labeled_at: float | None = None
    ) -> int:
        """Insert `item` unless its text is already stored, and label it as `label` does."""
        row = serialize_item(item)
        with self.database.begin_write() as connection:
            self._delete_expired_duplicates(connection, [row["digest"]])
            if (stored_id := connection.scalar(select(items.c.id).filter_by(digest=row["digest"]))) is None:
                connection.execute(insert(items), [row])
            return insert_label(connection, stored_id or item.id, label, reviewer, seen_labeled_at)

    def undo_label(self, label_id: int, reviewer: str) -> ReviewItem | None:
        """Delete one of `reviewer`'s labels, and return the item with its previous label restored.

        Returns None if the item was stored only for this label, as a tried prompt is. Its text is then erased.
        """
        with self.database.begin_write() as connection:
            statement = delete(labels).filter_by(id=label_id, reviewer=reviewer).returning(labels.c.item)
            if (item_id := connection.scalar(statement)) is None:
                raise UnknownItemError(f"Cannot undo label {label_id}: it was deleted, or another reviewer added it.")
            apply_latest_label(connection, item_id)
            delete_unreferenced_items(connection, items.c.id == item_id)
            if connection.scalar(select(items.c.id).filter_by(id=item_id)):
                return load_item(connection, item_id)
        self.database.truncate_write_ahead_log()
        return None

    def list_labeled_items(self, query: str = "") -> list[ReviewItem]:
        """Return the labeled items, oldest first. Of items with equal texts, only the last labeled is returned."""
        labeled_items = (item for item in self.iterate_items("labeled", query) if item.label is not None)
        latest_items = {(item.role, item.text): item for item in sorted(labeled_items, key=attrgetter("labeled_at"))}
        return sorted(latest_items.values(), key=attrgetter("first_seen"))

    def iterate_exported_items(self, status: ItemStatus, query: str = "") -> Iterator[ReviewItem]:
        """With the status "labeled", the items have no conflicting labels, so `learn --data` accepts them."""
        return iter(self.list_labeled_items(query)) if status == "labeled" else self.iterate_items(status, query)

    def get_label_revision(self) -> tuple[int, int]:
        """Return a value that changes whenever a label is added or deleted."""
        with self.database.begin_read() as connection:
            label_count, last_id = connection.execute(select(func.count(), func.max(labels.c.id))).one()
        return label_count, last_id or 0

    def get_allowlist_entries(self) -> LabeledExpiries:
        """Return the texts labeled harmless, for `Guard.replace_labeled_entries`. Each expires with its item."""
        statement = select(*items.c["text_digests", "first_seen", "last_blocked"]).where(self._build_filter("harmless"))
        with self.database.begin_read() as connection:
            return {
                digest: max(
                    row.first_seen + self.settings.labeled_retention_days * SECONDS_PER_DAY,
                    row.last_blocked + self.settings.retention_days * SECONDS_PER_DAY,
                )
                for row in connection.execute(statement)
                for digest in row.text_digests.split()
            }

    def get_last_retraction_id(self) -> int | None:
        """Return None unless a label was undone or reversed since `delete_retractions`."""
        with self.database.begin_read() as connection:
            last_id: int | None = connection.scalar(select(func.max(retractions.c.id)))
        return last_id

    def delete_retractions(self, last_retraction_id: int) -> None:
        with self.database.begin_write() as connection:
            connection.execute(delete(retractions).where(retractions.c.id <= last_retraction_id))

    def update_pending_item(self, item_id: str, **values: Any) -> None:
        """Set column `values` on an item, unless it has been labeled."""
        with self.database.begin_write() as connection:
            connection.execute(
                update(items).where(items.c.id == item_id, _FILTER_BY_STATUS["waiting"]).values(**values)
            )

    def delete_items(self, ids: Sequence[str] | None = None, *, containing: str = "") -> int:
        """Permanently delete items and their labels, and return the item count.

        `ids` are ids of items or verdicts. If `ids` is None, deletes every item whose text contains `containing`.
        """
        if ids is None:
            return self._delete_matching_items(_build_text_filter(containing))
        return self._delete_matching_items(
            items.c.id.in_([item.id for id in ids for item in self.find_items(id)] + [*map(normalize_search_text, ids)])
        )

    def delete_expired_rows(self) -> int:
        """Delete expired items, sessions and traffic counts, and return the item count.

        Queries already exclude expired items before this runs.
        """
        now = time.time()
        with self.database.begin_write() as connection:
            connection.execute(delete(blocks).where(blocks.c.last_blocked <= self._get_retention_cutoff()))
            connection.execute(delete(sessions).where(sessions.c.expires < now))
            connection.execute(delete(traffic).where(traffic.c.start < now - _TRAFFIC_RETENTION_DAYS * SECONDS_PER_DAY))
        return self._delete_matching_items(~self._build_retention_filter())

    def get_counts(self) -> QueueCounts:
        """Return the number of unexpired items in each status."""
        with self.database.begin_read() as connection:
            is_counted = and_(self._build_retention_filter(), or_(IS_WAITING, _FILTER_BY_STATUS["labeled"]))
            grouped = select(items.c.label, func.count()).where(is_counted).group_by(items.c.label)
            count_by_label = {row[0]: row[1] for row in connection.execute(grouped)}
            last_trained_id = connection.scalar(select(func.max(runs.c.last_label))) or 0
            new_labels = select(func.count(labels.c.item.distinct()), func.max(labels.c.id))
            new_count, last_label_id = connection.execute(new_labels.where(labels.c.id > last_trained_id)).one()
        return QueueCounts(
            waiting=count_by_label.get(None, 0),
            attack=count_by_label.get(1, 0),
            harmless=count_by_label.get(0, 0),
            unlearned=new_count,
            last_label=last_label_id or last_trained_id,
        )

    def get_traffic(self, since: float, step_s: int) -> dict[int, dict[str, int]]:
        """Return verdict counts by interval start time and outcome. `step_s` must be a multiple of 300."""
        counts_by_start: dict[int, dict[str, int]] = {}
        with self.database.begin_read() as connection:
            for start, outcome, total in connection.execute(select(traffic).where(traffic.c.start >= since)):
                counts = counts_by_start.setdefault(start - start % step_s, {})
                counts[outcome] = counts.get(outcome, 0) + total
        return counts_by_start

    def record_training_run(self, last_label_id: int, promoted: bool, summary: str) -> None:
        """Store the result of a run that used the labels up to `last_label_id`."""
        with self.database.begin_write() as connection:
            values = {"at": time.time(), "last_label": last_label_id, "promoted": promoted, "summary": summary}
            connection.execute(insert(runs).values(values))

    def get_last_training_run(self) -> TrainingRun | None:
        """Return the latest run, or None if there has been none."""
        statement = select(*runs.c["at", "last_label", "promoted", "summary"]).order_by(runs.c.id.desc()).limit(1)
        with self.database.begin_read() as connection:
            row = connection.execute(statement).first()
        return TrainingRun(*row) if row else None

    def _find_items(self, connection: Connection, id: str) -> list[ReviewItem]:
        id = extract_verdict_id(id) or normalize_search_text(id)
        matches = find_blocked_items(connection, id, self._get_retention_cutoff())
        if all(item.id != id for item in matches):
            rows = connection.execute(select(items).where(items.c.id == id, self._build_retention_filter()))
            matches += map(deserialize_item, rows)
        return matches

    def _get_retention_cutoff(self) -> float:
        return time.time() - self.settings.retention_days * SECONDS_PER_DAY

    def _build_retention_filter(self) -> ColumnElement[bool]:
        cutoff = self._get_retention_cutoff()
        labeled_cutoff = time.time() - self.settings.labeled_retention_days * SECONDS_PER_DAY
        return or_(
            and_(items.c.label.is_(None), items.c.first_seen > cutoff),
            and_(items.c.label.is_not(None), items.c.first_seen > labeled_cutoff),
            items.c.last_blocked > cutoff,
        )

    def _build_filter(self, status: ItemStatus, query: str = "") -> ColumnElement[bool]:
        """Match the unexpired items with `status` whose text contains `query`. Blocks without a text never match."""
        matches_text = _build_text_filter(query) if query else items.c.folded != "" if status == "all" else true()
        return and_(self._build_retention_filter(), _FILTER_BY_STATUS[status], matches_text)

    def _delete_expired_duplicates(self, connection: Connection, digests: list[str]) -> None:
        connection.execute(delete(items).where(items.c.digest.in_(digests), ~self._build_retention_filter()))

    def _delete_matching_items(self, condition: ColumnElement[bool]) -> int:
        with self.database.begin_write() as connection:
            deleted_count = connection.execute(delete(items).where(condition)).rowcount
        if deleted_count:
            self.database.truncate_write_ahead_log()
        return deleted_count


def select_single_item(matches: Sequence[ReviewItem]) -> ReviewItem:
    """Return the only result of `find_items`. A label must not apply to a text that its reviewer has not chosen."""
    if not matches:
        raise UnknownItemError("No item in the queue has this id. It may have expired or been deleted.")
    if len(matches) > 1:
        raise DataError(
            f"This id has {len(matches)} texts. Label one by its item id: {', '.join(item.id for item in matches)}"
        )
    return matches[0]


def get_bucket_start(timestamp: float) -> int:
    return int(timestamp) // TRAFFIC_BUCKET_S * TRAFFIC_BUCKET_S


def _build_text_filter(substring: str) -> ColumnElement[bool]:
    return items.c.folded.contains(normalize_search_text(substring), autoescape=True)
