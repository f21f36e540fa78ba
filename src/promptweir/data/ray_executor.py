"""Run jobs on a Ray cluster, and return their results in order.

The driver reads the files and sends batches, so the nodes need no shared disk.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TypeVar

from promptweir.core.errors import CheckError, PromptweirError, SettingsError, require_extra
from promptweir.core.iterators import create_batches

Job = TypeVar("Job")
Result = TypeVar("Result")

LOCAL_ADDRESS = "local"
LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this keeps the cluster on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    # A head node still queries cloud metadata endpoints. A proxy URL without a host makes those requests fail locally.
    "http_proxy": "http://",
    "no_proxy": "127.0.0.1",
}
"""The environment in which to import and start Ray so that it makes no external connection."""

_JOBS_PER_WORKER = 16  # per submitted batch, which bounds memory; workers are idle only at the end of a batch


class RayExecutor:
    def __init__(self, ray: Any) -> None:
        self._ray = ray

    def map_jobs(
        self, function: Callable[[Job], Result], jobs: Iterable[Job], *, use_gpu: bool = False
    ) -> Iterator[tuple[Job, Result]]:
        """Yield each job with its result, exactly once. Ray retries a job if its worker dies."""
        resource_name = "GPU" if use_gpu else "CPU"
        if not (worker_count := int(self._ray.cluster_resources().get(resource_name, 0))):
            raise SettingsError(f"The Ray cluster has no {resource_name}. Start a worker node that has one.")

        def run_job(row: dict[str, Any]) -> dict[str, Any]:
            try:
                return {"payload": _OpaquePayload(function(row["payload"].value))}
            except PromptweirError as error:
                return {"payload": _OpaquePayload(error)}

        for job_batch in create_batches(jobs, _JOBS_PER_WORKER * worker_count):
            rows = self._ray.data.from_items(
                [{"payload": _OpaquePayload(job)} for job in job_batch], override_num_blocks=len(job_batch)
            )
            try:
                for job, row in zip(job_batch, rows.map(run_job, num_gpus=int(use_gpu)).iter_rows(), strict=True):
                    if isinstance(result := row["payload"].value, PromptweirError):
                        raise result
                    yield job, result
            except self._ray.exceptions.RayError as error:  # the original message may contain row text
                raise CheckError(
                    f"The Ray job failed with {type(error).__name__}. Is this release of promptweir on every node?"
                ) from None


class _OpaquePayload:
    """Prevents Ray Data from converting `value` to Arrow, or printing it in logs."""

    def __init__(self, value: Any) -> None:
        self.value = value


@contextmanager
def open_ray_executor(address: str | None) -> Iterator[RayExecutor | None]:
    """Connect to `address`, or yield None without one. `LOCAL_ADDRESS` starts a cluster for the duration of the block.

    Ray prints notices to `sys.stdout`, so the block redirects that to standard error.
    """
    if address is None:
        yield None
        return
    require_extra("ray", "ray")
    from unittest.mock import patch

    with patch.dict(os.environ, LOOPBACK_ENVIRONMENT if address == LOCAL_ADDRESS else {}):
        import ray
        import ray.data

        try:
            init_options: dict[str, Any] = {"include_dashboard": False} if address == LOCAL_ADDRESS else {}
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **init_options)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise SettingsError(f"Cannot use the Ray cluster at {address}: {error}") from None
    for logger_name in ("ray.data", "ray.air.util.tensor_extensions"):  # the second logs non-Arrow values in Ray 2.52
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars, context.execution_options.preserve_order = False, True
    try:
        with redirect_stdout(sys.stderr):
            yield RayExecutor(ray)
    finally:
        ray.shutdown()
