"""Reviewer authentication.

A session secret is split in two. The first half is an HttpOnly cookie. The second half is a request header that only
the page's origin can supply. That blocks requests from other sites, and from other ports on this host, which share
its cookies.
"""

import threading
import time
from urllib.parse import quote, unquote

from cachetools import LRUCache
from fastapi import HTTPException, Request, Response

from promptweir.store.queue import ReviewQueue
from promptweir.store.sessions import SessionStore

SESSION_COOKIE = "promptweir_review"
TOKEN_HEADER = "X-Review-Token"
MAX_LOGIN_ATTEMPTS = 10
_ATTEMPT_WINDOW_S = 300
_MAX_TRACKED_CLIENTS = 10_000


class ReviewerAuthenticator:
    def __init__(self, queue: ReviewQueue) -> None:
        self._sessions, self._settings = SessionStore(queue), queue.settings
        self._attempt_times: LRUCache[tuple[str, str], list[float]] = LRUCache(_MAX_TRACKED_CLIENTS)
        self._lock = threading.Lock()

    def start_session(self, request: Request, response: Response, name: str, password: str) -> str:
        """Set the session cookie on `response`, and return the value for `TOKEN_HEADER`."""
        if not self._settings.reviewers:
            raise HTTPException(403, "No reviewer is configured. Add one to review.reviewers, and reload the service.")
        client_key = request.client.host if request.client else "", name if name in self._settings.reviewers else ""
        self._count_attempt(client_key)
        if not (secret := self._sessions.create_session(name, password)):
            raise HTTPException(401, "The name or the password is incorrect.")
        with self._lock:
            self._attempt_times.pop(client_key, None)
        midpoint = len(secret) // 2
        response.set_cookie(
            SESSION_COOKIE,
            f"{secret[:midpoint]}.{quote(name, safe='')}",
            max_age=int(3600 * self._settings.session_hours),
            path=None,  # browsers then default to the API's URL path, including any reverse proxy prefix
            secure=request.headers.get("origin", "").startswith("https:") or request.url.scheme == "https",
            httponly=True,
            samesite="strict",
        )
        return secret[midpoint:]

    def end_session(self, request: Request, response: Response) -> None:
        self._sessions.delete_session(*_parse_credentials(request))
        response.delete_cookie(SESSION_COOKIE, path=None)  # type: ignore[arg-type]

    def authenticate_reviewer(self, request: Request) -> str:
        """Return the reviewer's name, or raise a 401 error if `request` has no valid session."""
        name, secret = _parse_credentials(request)
        if not self._sessions.is_session_valid(name, secret):
            raise HTTPException(401, "The session is missing or has expired. Sign in.")
        return name

    def _count_attempt(self, client_key: tuple[str, str]) -> None:
        now = time.monotonic()
        with self._lock:
            recent_times = [
                start for start in self._attempt_times.get(client_key, ()) if start > now - _ATTEMPT_WINDOW_S
            ]
            if len(recent_times) >= MAX_LOGIN_ATTEMPTS:
                message = f"{MAX_LOGIN_ATTEMPTS} sign-in attempts failed. Retry in {_ATTEMPT_WINDOW_S // 60} minutes."
                raise HTTPException(429, message, {"Retry-After": str(_ATTEMPT_WINDOW_S)})
            self._attempt_times[client_key] = [*recent_times, now]


def _parse_credentials(request: Request) -> tuple[str, str]:
    """Return the reviewer name and the session secret."""
    secret_prefix, _, quoted_name = request.cookies.get(SESSION_COOKIE, "").partition(".")
    return unquote(quoted_name), f"{secret_prefix}{request.headers.get(TOKEN_HEADER, '')}"
