"""Create the review queue's tables."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "promptweir_items",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False, unique=True),
        sa.Column("first_seen", sa.Double, nullable=False, index=True),
        sa.Column("last_seen", sa.Double, nullable=False),
        sa.Column("times_seen", sa.BigInteger, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("priority", sa.Double, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("action", sa.Text, nullable=False),
        sa.Column("score", sa.Double, nullable=False),
        sa.Column("category", sa.Text),
        sa.Column("model_version", sa.Text, nullable=False),
        sa.Column("label", sa.Integer, index=True),
        sa.Column("reviewer", sa.Text),
        sa.Column("labeled_at", sa.Double),
        sa.Column("excerpt", sa.Boolean, nullable=False),
        sa.Column("sketch", sa.LargeBinary, nullable=False),
        sa.Column("evidence", sa.JSON, nullable=False),
        sa.Column("text", sa.LargeBinary, nullable=False),
        sa.Column("folded", sa.Text, nullable=False),
    )
    op.create_table(
        "promptweir_labels",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column(
            "item", sa.Text, sa.ForeignKey("promptweir_items.id", ondelete="CASCADE"), nullable=False, index=True
        ),
        sa.Column("label", sa.Integer, nullable=False),
        sa.Column("reviewer", sa.Text, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "promptweir_traffic",
        sa.Column("start", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("outcome", sa.Text, primary_key=True),
        sa.Column("total", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "promptweir_sessions",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("expires", sa.Double, nullable=False),
    )
    op.create_table(
        "promptweir_runs",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("last_label", sa.Integer, nullable=False),
        sa.Column("promoted", sa.Boolean, nullable=False),
        sa.Column("summary", sa.Text, nullable=False),
    )
