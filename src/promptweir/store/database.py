"""Connections and transactions. All SQLite-specific and PostgreSQL-specific code is in this module."""

import re
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from promptweir.core.errors import PromptweirError, SettingsError, require_extra

LOCK_TIMEOUT_S = 20
_ADVISORY_LOCK_KEY = 0x70_77_65_69_72  # arbitrary, but it must be the same on every replica
_ALEMBIC_LOCK = threading.Lock()  # Alembic stores the running migration in a global variable


class StoreError(PromptweirError):
    """The review database is unreachable, or a statement failed."""


class ReviewDatabase:
    def __init__(self, location: str) -> None:
        self._engine = _create_engine(location)
        self._is_sqlite = self._engine.dialect.name == "sqlite"
        self._is_migrated = False

    @contextmanager
    def begin_read(self) -> Iterator[Connection]:
        self._run_migrations()
        with self._begin_transaction(write=False) as connection:
            yield connection

    @contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Hold a write lock across all processes and replicas. The commit is durable when the context exits."""
        self._run_migrations()
        with self._begin_transaction(write=True) as connection:
            yield connection

    def truncate_write_ahead_log(self) -> None:
        """Call this after a deletion. SQLite's write-ahead log otherwise retains the deleted text."""
        if self._is_sqlite:
            with self._convert_errors(), self._engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _begin_transaction(self, *, write: bool) -> Iterator[Connection]:
        with self._convert_errors(), self._engine.begin() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            elif write:
                connection.exec_driver_sql(  # the idle timeout releases the lock of a stalled replica
                    f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_S}s'; "
                    f"SET LOCAL idle_in_transaction_session_timeout = '{LOCK_TIMEOUT_S}s'; "
                    f"SET LOCAL synchronous_commit = on; SELECT pg_advisory_xact_lock({_ADVISORY_LOCK_KEY})"
                )
            yield connection

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, OSError) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            # Only the first line is used, because PostgreSQL's detail lines may contain row data.
            reason = str(cause).partition("\n")[0] if isinstance(error, DBAPIError | OSError) else type(error).__name__
            url = self._engine.url
            location = url.database if self._is_sqlite else url.set(query={}).render_as_string()
            raise StoreError(f"The review database {location} failed: {reason}") from None

    def _run_migrations(self) -> None:
        if self._is_migrated:
            return
        from alembic.command import upgrade
        from alembic.config import Config
        from alembic.util import CommandError

        with _ALEMBIC_LOCK, self._convert_errors():
            if self._is_sqlite and not (path := Path(self._engine.url.database or "")).exists():
                path.touch(mode=0o600)  # SQLite copies these permissions to its write-ahead log
            with self._begin_transaction(write=True) as connection:
                config = Config(attributes={"connection": connection})
                config.set_main_option("script_location", "promptweir.store:migrations")
                try:
                    upgrade(config, "head")
                except CommandError:
                    raise StoreError("The review database is from a later release. Upgrade promptweir.") from None
            self._is_migrated = True


def _create_engine(location: str) -> Engine:
    if "://" not in location and re.search(r"(?i)(^|[\s;])(host|server|dbname|user|password)\s*=", location):
        raise SettingsError("review.database looks like a connection string. Write it as a postgresql:// URL.")
    try:
        url = make_url(location) if "://" in location else URL.create("sqlite", database=location)
    except (ArgumentError, ValueError):
        raise SettingsError("review.database is not a valid URL.") from None
    if url.get_backend_name() in ("postgresql", "postgres"):
        require_extra("postgres", "psycopg")
        url = url.set(drivername="postgresql+psycopg", query={"connect_timeout": "5", **url.query})
        return create_engine(url, hide_parameters=True, pool_pre_ping=True)
    if url.drivername != "sqlite" or url.database in (None, "", ":memory:"):
        raise SettingsError("review.database must be the path of an SQLite file, or a postgresql:// URL.")
    url = url.set(database=str(Path(url.database or "").expanduser().absolute()))
    engine = create_engine(url, hide_parameters=True, connect_args={"timeout": LOCK_TIMEOUT_S, "isolation_level": None})
    event.listen(engine, "connect", _configure_sqlite)
    return engine


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}").fetchall()
