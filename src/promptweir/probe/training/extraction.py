"""Extract activations for batches of prompts, locally or on a Ray cluster."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

from promptweir.core.errors import ModelError
from promptweir.data.ray_executor import RayExecutor
from promptweir.probe.backends import load_backend
from promptweir.probe.backends.base import ProbeBackend
from promptweir.probe.classifiers import Floats
from promptweir.probe.model import ModelIdentity
from promptweir.probe.pooling import PoolingSpec
from promptweir.probe.prompt import TokenizedPrompt


@dataclass(frozen=True, slots=True)
class ExtractionJob:
    prefix_ids: tuple[int, ...]
    """The tokens with which all `prompts` start."""
    prompts: dict[bytes, TokenizedPrompt]
    """By cache key."""


def run_extraction_jobs(
    backend: ProbeBackend, pooling: PoolingSpec, jobs: Iterable[ExtractionJob], executor: RayExecutor | None
) -> Iterator[tuple[ExtractionJob, list[Floats]]]:
    if executor is None:
        return ((job, _run_job(backend, pooling, job)) for job in jobs)
    identity = backend.get_model_identity()
    if Path(identity.name).is_dir():
        identity = replace(identity, name=str(Path(identity.name).resolve()))
    run_job = partial(_run_job_on_worker, identity, backend.device_type, pooling)
    return executor.map_jobs(run_job, jobs, use_gpu=backend.device_type == "cuda")


def _run_job(backend: ProbeBackend, pooling: PoolingSpec, job: ExtractionJob) -> list[Floats]:
    return backend.extract_activations(list(job.prompts.values()), pooling, job.prefix_ids)


def _run_job_on_worker(identity: ModelIdentity, device: str, pooling: PoolingSpec, job: ExtractionJob) -> list[Floats]:
    return _run_job(_load_worker_backend(identity, device), pooling, job)


@lru_cache(maxsize=1)
def _load_worker_backend(identity: ModelIdentity, device: str) -> ProbeBackend:
    backend = load_backend(identity.name, device=device, dtype=identity.precision)
    if backend.get_model_identity().weights_sha256 != identity.weights_sha256:
        raise ModelError(f"A Ray node has different weights for {identity.name} from this machine's.")
    return backend
