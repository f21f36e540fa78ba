"""Add the block records, the label retractions, and the item columns for policies and the allowlist."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("promptweir_items", sa.Column("policy", sa.Text, nullable=False, server_default="default"))
    op.add_column("promptweir_items", sa.Column("is_queued", sa.Boolean, nullable=False, server_default=sa.true()))
    op.add_column("promptweir_items", sa.Column("last_blocked", sa.Double, nullable=False, server_default="0"))
    op.add_column("promptweir_items", sa.Column("text_digests", sa.Text, nullable=False, server_default=""))
    op.create_index(
        "ix_promptweir_items_status", "promptweir_items", ["label", "is_queued", "first_seen", "last_blocked"]
    )
    # The digest of a complete text is its allowlist digest. That of a truncated text was not stored.
    op.execute("UPDATE promptweir_items SET text_digests = digest WHERE NOT excerpt")
    op.create_table(
        "promptweir_blocks",
        sa.Column("sequence", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("verdict_id", sa.Text, nullable=False, index=True),
        sa.Column(
            "item", sa.Text, sa.ForeignKey("promptweir_items.id", ondelete="CASCADE"), nullable=False, index=True
        ),
        sa.Column("last_blocked", sa.Double, nullable=False, index=True),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("policy", sa.Text, nullable=False),
        sa.Column("score", sa.Double, nullable=False),
        sa.Column("category", sa.Text),
        sa.Column("model_version", sa.Text, nullable=False),
        sa.Column("evidence", sa.JSON, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "promptweir_retractions",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sqlite_autoincrement=True,
    )
