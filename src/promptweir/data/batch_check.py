"""Check a stream of rows in order, holding only a bounded batch at a time."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from promptweir.core.detector import Detector
from promptweir.core.errors import ModelError
from promptweir.core.iterators import create_batches
from promptweir.core.verdict import Verdict
from promptweir.data.ray_executor import RayExecutor
from promptweir.data.rows import InputRow

if TYPE_CHECKING:
    from promptweir.screen.guard import Guard

_MAX_BATCH_ROWS = 512
_MAX_BATCH_CHARS = 2_000_000


def check_rows(
    detector: Detector, rows: Iterable[InputRow], role: str | None = None
) -> Iterator[tuple[InputRow, Verdict]]:
    """Each row is checked under `role` if given, else under its own `role` column, else as "user"."""
    for batch in _create_row_batches(rows):
        yield from zip(batch, _check_batch(detector, role, batch), strict=True)


def check_rows_on_cluster(
    executor: RayExecutor, guard: "Guard", rows: Iterable[InputRow], role: str | None = None
) -> Iterator[tuple[InputRow, Verdict]]:
    """Run `check_rows` with copies of `guard` on the cluster. `on_verdict` is called in this process."""
    settings = guard.settings.model_dump_json(exclude_unset=True, exclude={"serve", "review"})
    check_batch = partial(_check_on_worker, settings, guard.model.manifest.model_dump_json(), role)
    for batch, verdicts in executor.map_jobs(check_batch, _create_row_batches(rows)):
        for row, verdict in zip(batch, verdicts, strict=True):
            yield row, verdict if row.error else guard.notify_listener(verdict)


def _create_row_batches(rows: Iterable[InputRow]) -> Iterator[list[InputRow]]:
    return create_batches(
        rows, _MAX_BATCH_CHARS, lambda row: max(len(str(row.fields or row.text)), _MAX_BATCH_CHARS // _MAX_BATCH_ROWS)
    )


def _check_batch(detector: Detector, role: str | None, batch: list[InputRow]) -> list[Verdict]:
    valid_rows = [row for row in batch if row.error is None]
    roles = [role or row.get("role") or "user" for row in valid_rows]
    verdicts = iter(detector.check_many([row.text for row in valid_rows], role=roles))
    return [
        next(verdicts) if row.error is None else Verdict.from_error(row.error, detector.model_version) for row in batch
    ]


def _check_on_worker(settings: str, manifest: str, role: str | None, batch: list[InputRow]) -> list[Verdict]:
    return _check_batch(_load_worker_guard(settings, manifest), role, batch)


@lru_cache(maxsize=1)
def _load_worker_guard(settings: str, manifest: str) -> "Guard":
    from promptweir.core.settings import Settings
    from promptweir.screen.guard import Guard

    guard = Guard(settings=Settings.model_validate_json(settings), threads=1)
    if guard.model.manifest.model_dump_json() != manifest:
        raise ModelError("A Ray node has a different model from this machine's. Install the same one on every node.")
    return guard
