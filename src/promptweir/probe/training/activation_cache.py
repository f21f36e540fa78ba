"""A disk cache of pooled activations, keyed by prompt, so that the model processes each prompt once.

The cache stores vectors and hashes. Queued prompts are in a temporary database that is deleted on exit.
"""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from promptweir.core.errors import DataError, ModelError
from promptweir.data.published import get_cache_directory
from promptweir.data.ray_executor import RayExecutor
from promptweir.probe.backends.base import ProbeBackend
from promptweir.probe.classifiers import Floats
from promptweir.probe.pooling import PoolingSpec
from promptweir.probe.prompt import TokenizedPrompt
from promptweir.probe.training.extraction import ExtractionJob, run_extraction_jobs

FORMAT_VERSION = 1
"""Part of the file name, so that a release with different pooling uses a new file."""
_CPU_BATCH_TOKENS = 1024
_ACCELERATOR_BATCH_TOKENS = 8192
_MIN_PROMPTS_PER_PREFIX = 4  # with fewer, caching a shared prefix saves less than the separate batches cost
_MIN_LENGTH_RATIO = 0.8  # of a batch's shortest row to its longest, which bounds padding

ProgressCallback = Callable[[int, int], None]
"""Called with the processed token count and the total token count."""


class _QueuedPrompt(NamedTuple):
    serialized_prefix: str
    key: bytes
    token_count: int
    serialized_prompt: str


class ActivationCache:
    def __init__(
        self,
        backend: ProbeBackend,
        pooling: PoolingSpec,
        directory: Path | None = None,
        executor: RayExecutor | None = None,
    ) -> None:
        self.backend, self.pooling, self._executor = backend, pooling, executor
        self.directory = directory or get_cache_directory("activations")
        cache_key = repr((backend.get_model_identity().weights_sha256, pooling.layers, pooling.window))
        self.path = self.directory / f"v{FORMAT_VERSION}-{hashlib.sha256(cache_key.encode()).hexdigest()[:24]}.sqlite"
        self._dtype = np.dtype("<f2" if pooling.window else "<f4")  # unscaled states can overflow float16
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self.path.touch(mode=0o600)
            self._database = sqlite3.connect(self.path, timeout=60)
            self._database.executescript(
                """
                PRAGMA page_size = 32768; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
                CREATE TABLE IF NOT EXISTS pooled (key BLOB PRIMARY KEY, width INTEGER, vectors BLOB);
                """
            )
            # A separate connection, because an open cursor would pin a snapshot of a cache that other processes share.
            self._queue = sqlite3.connect("")
            self._queue.execute("CREATE TABLE pending (key PRIMARY KEY, prefix, token_count, prompt)")
        except (OSError, sqlite3.Error) as error:
            raise self._convert_error(error) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._database.close()
        self._queue.close()
        if isinstance(error, sqlite3.Error):
            raise self._convert_error(error) from None

    def enqueue_prompt(self, prompt: TokenizedPrompt) -> bytes:
        """Return the prompt's key, and queue the prompt for `extract_pending_activations` unless it is cached."""
        serialized = json.dumps([prompt.ids, prompt.start, prompt.end, sorted(prompt.message_spans.items())])
        key = hashlib.sha256(serialized.encode()).digest()[:16]
        if not self._database.execute("SELECT 1 FROM pooled WHERE key = ?", (key,)).fetchall():
            row = key, json.dumps(prompt.ids[: prompt.start]), len(prompt.ids) - prompt.start, serialized
            self._queue.execute("INSERT OR IGNORE INTO pending VALUES (?, ?, ?, ?)", row)
        return key

    def extract_pending_activations(self, on_progress: ProgressCallback | None = None) -> None:
        """Process the queued prompts. Each batch is committed, so an interrupted run loses at most one batch."""
        self._queue.executescript(
            f"""
            UPDATE pending SET token_count = token_count + json_array_length(prefix), prefix = '[]'
            WHERE prefix IN (SELECT prefix FROM pending GROUP BY prefix HAVING count(*) < {_MIN_PROMPTS_PER_PREFIX});
            """
        )
        processed_tokens = 0
        total_tokens = int(self._queue.execute("SELECT total(token_count) FROM pending").fetchone()[0])
        # Longest first, so that an out-of-memory error occurs early.
        rows = self._queue.execute("SELECT prefix, key, token_count, prompt FROM pending ORDER BY 1, 3 DESC")
        jobs = (
            ExtractionJob(tuple(json.loads(prefix)), {row.key: _parse_prompt(row.serialized_prompt) for row in batch})
            for prefix, prompts in groupby(map(_QueuedPrompt._make, rows), lambda row: row.serialized_prefix)
            for batch in self._create_batches(prompts)
        )
        for job, pooled_rows in run_extraction_jobs(self.backend, self.pooling, jobs, self._executor):
            with self._database:
                for key, pooled in zip(job.prompts, pooled_rows, strict=True):
                    self.store_vectors(key, pooled)
            processed_tokens += sum(len(prompt.ids) - len(job.prefix_ids) for prompt in job.prompts.values())
            if on_progress:
                on_progress(processed_tokens, total_tokens)
        self._queue.executescript("DELETE FROM pending")

    def store_vectors(self, key: bytes, pooled: Floats) -> None:
        if not np.isfinite(pooled).all():
            raise ModelError(f"{self.backend.name} produces activations that are not finite. Try --dtype float32.")
        row = key, pooled.shape[-1], pooled.astype(self._dtype).tobytes()
        self._database.execute("INSERT OR IGNORE INTO pooled VALUES (?, ?, ?)", row)

    def get_vectors(self, key: bytes) -> Floats:
        """Return [vectors, layers, width]."""
        width, vectors = self._database.execute("SELECT width, vectors FROM pooled WHERE key = ?", (key,)).fetchone()
        return np.frombuffer(vectors, self._dtype).reshape(-1, len(self.pooling.layers), width)

    def _create_batches(self, prompts: Iterable[_QueuedPrompt]) -> Iterator[list[_QueuedPrompt]]:
        """`prompts` must be sorted by decreasing `token_count`."""
        max_tokens = _CPU_BATCH_TOKENS if self.backend.device_type == "cpu" else _ACCELERATOR_BATCH_TOKENS
        batch: list[_QueuedPrompt] = []
        for prompt in prompts:
            if batch and (
                (len(batch) + 1) * batch[0].token_count > max_tokens
                or prompt.token_count < _MIN_LENGTH_RATIO * batch[0].token_count
            ):
                yield batch
                batch = []
            batch.append(prompt)
        yield batch

    def _convert_error(self, error: Exception) -> DataError:
        return DataError(f"Cannot use the cache {self.path} ({error}). Delete it, or set --cache to another directory.")


def _parse_prompt(serialized: str) -> TokenizedPrompt:
    ids, start, end, message_spans = json.loads(serialized)
    return TokenizedPrompt(ids, start, end, {index: tuple(span) for index, span in message_spans})
