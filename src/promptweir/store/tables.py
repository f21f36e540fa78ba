"""The current schema. Times are Unix timestamps in seconds. A change here requires a migration."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    and_,
    true,
)

metadata = MetaData()

items = Table(
    "promptweir_items",
    metadata,
    Column("id", Text, primary_key=True),  # the id of the first verdict on this text
    Column("digest", Text, nullable=False, unique=True),
    Column("first_seen", Double, nullable=False, index=True),
    Column("last_seen", Double, nullable=False),
    Column("times_seen", BigInteger, nullable=False),
    Column("source", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("priority", Double, nullable=False),
    Column("role", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("score", Double, nullable=False),
    Column("category", Text),
    Column("model_version", Text, nullable=False),
    Column("label", Integer, index=True),
    Column("reviewer", Text),
    Column("labeled_at", Double),
    Column("excerpt", Boolean, nullable=False),
    Column("sketch", LargeBinary, nullable=False),  # the MinHash of the text
    Column("evidence", JSON, nullable=False),
    Column("text", LargeBinary, nullable=False),  # bytes, because a text column rejects NUL and lone surrogates
    Column("folded", Text, nullable=False),  # the text after normalize_search_text
    Column("policy", Text, nullable=False, server_default="default"),
    Column("is_queued", Boolean, nullable=False, server_default=true()),
    Column("last_blocked", Double, nullable=False, server_default="0"),
    Column("text_digests", Text, nullable=False, server_default=""),
    Index("ix_promptweir_items_status", "label", "is_queued", "first_seen", "last_blocked"),
)
IS_WAITING = and_(items.c.label.is_(None), items.c.is_queued == true())

# One row for each blocked text of each request. Rows are never updated.
blocks = Table(
    "promptweir_blocks",
    metadata,
    Column("sequence", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("verdict_id", Text, nullable=False, index=True),
    Column("item", Text, ForeignKey(items.c.id, ondelete="CASCADE"), nullable=False, index=True),
    Column("last_blocked", Double, nullable=False, index=True),
    Column("source", Text, nullable=False),
    Column("policy", Text, nullable=False),
    Column("score", Double, nullable=False),
    Column("category", Text),
    Column("model_version", Text, nullable=False),
    Column("evidence", JSON, nullable=False),
    sqlite_autoincrement=True,
)

# One row for each label that was undone or reversed, until the model is known to be free of it.
retractions = Table(
    "promptweir_retractions",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("at", Double, nullable=False),
    sqlite_autoincrement=True,
)

# The label history, used for undo and to count the labels added since the last training run.
labels = Table(
    "promptweir_labels",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("item", Text, ForeignKey(items.c.id, ondelete="CASCADE"), nullable=False, index=True),
    Column("label", Integer, nullable=False),
    Column("reviewer", Text, nullable=False),
    Column("at", Double, nullable=False),
    sqlite_autoincrement=True,
)

traffic = Table(
    "promptweir_traffic",
    metadata,
    Column("start", BigInteger, primary_key=True, autoincrement=False),
    Column("outcome", Text, primary_key=True),
    Column("total", BigInteger, nullable=False),
)

sessions = Table(
    "promptweir_sessions",
    metadata,
    Column("key", Text, primary_key=True),
    Column("expires", Double, nullable=False),
)

runs = Table(
    "promptweir_runs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("at", Double, nullable=False),
    Column("last_label", Integer, nullable=False),
    Column("promoted", Boolean, nullable=False),
    Column("summary", Text, nullable=False),
)
