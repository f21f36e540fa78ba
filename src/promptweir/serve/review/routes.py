"""The review page's static files and JSON API."""

import json
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

from promptweir.core.errors import PromptweirError
from promptweir.core.messages import Role
from promptweir.serve.errors import NO_TELEMETRY
from promptweir.serve.guard_manager import GuardManager
from promptweir.serve.review import MISSING_REGISTRY_MESSAGE
from promptweir.serve.review.authentication import TOKEN_HEADER, ReviewerAuthenticator
from promptweir.serve.review.trainer import BackgroundTrainer
from promptweir.store.database import StoreError
from promptweir.store.export import ExportFormat, encode_export
from promptweir.store.items import SelectionReason, create_review_item
from promptweir.store.labels import LabelConflictError
from promptweir.store.queue import ItemStatus, ReviewQueue, UnknownItemError

logger = logging.getLogger("promptweir")

_PAGE_SIZE, _MAX_PAGE_SIZE = 50, 500
_CHART_INTERVALS = {"4h": (300, 48), "2d": (3600, 48), "30d": (86_400, 30)}
"""Time span -> (seconds per interval, interval count)."""
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
SearchQuery = Annotated[str, Query(max_length=1_000)]


class LoginRequest(BaseModel):
    name: str = Field(max_length=64)
    password: str = Field(max_length=1_000)


class LabelRequest(BaseModel):
    item: str = Field(max_length=64)
    label: Literal[0, 1]
    seen_labeled_at: float = 0


class UndoRequest(BaseModel):
    label_id: int = Field(ge=0, lt=2**31)


class PromptCheckRequest(BaseModel):
    text: str
    role: Role = "user"
    label: Literal[0, 1] | None = None
    seen_labeled_at: float = 0


class AsciiJsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()  # ASCII escapes, because UTF-8 cannot encode a prompt's lone surrogates


def create_review_app(queue: ReviewQueue, guard_manager: GuardManager, trainer: BackgroundTrainer | None) -> FastAPI:
    app = FastAPI(openapi_url=None, telemetry=NO_TELEMETRY)
    app.middleware("http")(_enforce_same_origin)
    app.add_exception_handler(PromptweirError, _build_error_response)
    app.add_exception_handler(RequestValidationError, _build_error_response)
    authenticator = ReviewerAuthenticator(queue)
    ReviewerName = Annotated[str, Depends(authenticator.authenticate_reviewer)]
    api = APIRouter(prefix="/api", dependencies=[Depends(authenticator.authenticate_reviewer)])

    @app.post("/api/login")
    def handle_login(request: Request, response: Response, body: LoginRequest) -> dict[str, str]:
        return {"token": authenticator.start_session(request, response, body.name, body.password)}

    @api.post("/logout")
    def handle_logout(request: Request, response: Response) -> None:
        authenticator.end_session(request, response)

    @api.get("/overview")
    def get_overview(reviewer: ReviewerName, span: Literal["4h", "2d", "30d"] = "4h") -> Response:
        step_s, interval_count = _CHART_INTERVALS[span]
        first_start = (int(time.time()) // step_s - interval_count + 1) * step_s
        interval_starts = range(first_start, first_start + interval_count * step_s, step_s)
        counts_by_start, last_run = queue.get_traffic(first_start, step_s), queue.get_last_training_run()
        return AsciiJsonResponse(
            {
                "reviewer": reviewer,
                "model_version": guard_manager.guard.model_version,
                "stores_text": queue.settings.store_text,
                "counts": asdict(queue.get_counts()),
                "step_s": step_s,
                "traffic": [{"start": start, **counts_by_start.get(start, {})} for start in interval_starts],
                "learning": {
                    "unavailable_reason": None if trainer else MISSING_REGISTRY_MESSAGE,
                    "is_busy": bool(trainer and trainer.is_busy),
                    "learn_after": queue.settings.learn_after,
                    "last_run": last_run and asdict(last_run),
                },
            }
        )

    @api.get("/items")
    def list_items(
        status: ItemStatus = "waiting",
        search: SearchQuery = "",
        offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
        limit: Annotated[int, Query(ge=1, le=_MAX_PAGE_SIZE)] = _PAGE_SIZE,
    ) -> Response:
        if status == "waiting" and not search.strip():
            items = queue.next(offset + limit + 1)[offset:]
        else:
            items = queue.search_items(search.strip(), status, limit=limit + 1, offset=offset)
        notice = None if items else queue.describe_missing_id(search)
        return AsciiJsonResponse(
            {"items": [*map(asdict, items[:limit])], "has_more": len(items) > limit, "notice": notice}
        )

    @api.delete("/items/{id}")
    def delete_item(id: str) -> dict[str, int]:
        return {"deleted_count": queue.delete_items([id])}

    @api.post("/label")
    def label_item(reviewer: ReviewerName, body: LabelRequest) -> Response:
        label_id = queue.label(body.item, body.label, reviewer, seen_labeled_at=body.seen_labeled_at)
        return AsciiJsonResponse({"label_id": label_id})

    @api.post("/undo")
    def undo_label(reviewer: ReviewerName, body: UndoRequest) -> Response:
        item = queue.undo_label(body.label_id, reviewer)
        return AsciiJsonResponse({"item": item and asdict(item)})

    @api.get("/export")
    def export_items(
        status: ItemStatus = "labeled", search: SearchQuery = "", format: ExportFormat = "jsonl"
    ) -> Response:
        items = queue.iterate_exported_items(status, search.strip())
        prefetched = list(islice(items, 1))  # raises a database error before the 200 status is sent
        headers = {"Content-Disposition": f'attachment; filename="{status}.{format}"'}
        return StreamingResponse(
            encode_export(chain(prefetched, items), format), 200, headers, "application/octet-stream"
        )

    @api.post("/try")
    async def check_prompt(reviewer: ReviewerName, body: PromptCheckRequest) -> Response:
        """Check `body.text`. It is stored only if `body.label` is set."""
        max_chars = queue.settings.max_text_chars
        verdict = await guard_manager.check_input(body.text, role=body.role)
        reason: SelectionReason = "sample_blocked" if verdict.blocked else "sample_allowed"
        if not (item := create_review_item(verdict, reason, "page", max_chars)):
            raise HTTPException(400, "The prompt is empty.")
        if body.label is None:
            return AsciiJsonResponse({"item": asdict(item)})
        if not queue.settings.store_text or item.excerpt:
            raise HTTPException(400, f"Labeling requires review.store_text and at most {max_chars:,} characters.")
        item = replace(item, is_queued=False)  # so that undoing the label erases the text
        label_id = await run_in_threadpool(
            queue.add_labeled_item, item, body.label, reviewer, seen_labeled_at=body.seen_labeled_at
        )
        return AsciiJsonResponse({"label_id": label_id})

    @api.post("/learn", status_code=202)
    def request_training() -> None:
        if not trainer:
            raise HTTPException(409, MISSING_REGISTRY_MESSAGE)
        trainer.request_training()

    app.include_router(api)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


async def _enforce_same_origin(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    """Reject cross-origin requests other than GET and HEAD, including logins, and add the security headers."""
    is_cross_origin = request.headers.get("sec-fetch-site", "same-origin") != "same-origin"
    if request.method not in ("GET", "HEAD") and (is_cross_origin or TOKEN_HEADER not in request.headers):
        detail = f"This request must come from the review page's origin and have the {TOKEN_HEADER} header."
        response: Response = AsciiJsonResponse({"detail": detail}, 403)
    else:
        response = await call_next(request)
    response.headers.update(_SECURITY_HEADERS)
    return response


def _build_error_response(_request: Request, error: Exception) -> Response:
    if not isinstance(error, PromptweirError):
        return AsciiJsonResponse({"detail": "The request is malformed."}, 422)  # FastAPI's default echoes the input
    if isinstance(error, LabelConflictError):
        return AsciiJsonResponse({"detail": str(error), "item": asdict(error.item)}, 409)
    if isinstance(error, StoreError):
        logger.warning("%s", error)  # the message names the database, and the client may be unauthenticated
        return AsciiJsonResponse(
            {"detail": "The review database is slow or unavailable. The cause is in the service log."}, 503
        )
    return AsciiJsonResponse({"detail": str(error)}, 404 if isinstance(error, UnknownItemError) else 400)
