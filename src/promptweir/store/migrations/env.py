"""Alembic's entry point. `ReviewDatabase` passes a connection that already holds the write lock."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="promptweir_schema")
context.run_migrations()
