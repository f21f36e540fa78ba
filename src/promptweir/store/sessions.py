"""Reviewer sessions. They are stored in the database, so a login or logout applies to every replica."""

import hmac
import secrets
import time

from sqlalchemy import delete, insert, select

from promptweir.store.queue import ReviewQueue
from promptweir.store.tables import sessions


class SessionStore:
    def __init__(self, queue: ReviewQueue) -> None:
        self._database, self._settings = queue.database, queue.settings

    def create_session(self, name: str, password: str) -> str | None:
        """Return a new session secret, or None if `name` is unknown or `password` is incorrect."""
        expected_password = self._settings.reviewers.get(name) or secrets.token_hex()
        if not hmac.compare_digest(_compute_hmac(password, name), _compute_hmac(expected_password, name)):
            return None
        secret, expires = secrets.token_hex(32), time.time() + 3600 * self._settings.session_hours
        with self._database.begin_write() as connection:
            connection.execute(insert(sessions).values(key=self._derive_key(name, secret), expires=expires))
        return secret

    def is_session_valid(self, name: str, secret: str) -> bool:
        if name not in self._settings.reviewers:
            return False
        with self._database.begin_read() as connection:
            expires = connection.scalar(select(sessions.c.expires).filter_by(key=self._derive_key(name, secret)))
        return expires is not None and expires > time.time()

    def delete_session(self, name: str, secret: str) -> None:
        with self._database.begin_write() as connection:
            connection.execute(delete(sessions).filter_by(key=self._derive_key(name, secret)))

    def _derive_key(self, name: str, secret: str) -> str:
        """The stored key does not reveal `secret`, and a password change invalidates all of the reviewer's keys."""
        return _compute_hmac(self._settings.reviewers[name], f"{name}:{secret}")


def _compute_hmac(key: str, message: str) -> str:
    return hmac.new(key.encode(errors="surrogatepass"), message.encode(errors="surrogatepass"), "sha256").hexdigest()
