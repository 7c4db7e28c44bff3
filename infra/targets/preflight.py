"""The checks of a job's targets that come before anything is created."""

from __future__ import annotations

from gpuflow.core.errors import BadInput, GpuflowError, TryAgain
from gpuflow.core.job.schema import Job
from gpuflow.core.run.budget import SHORTEST_RENTAL_SECONDS, seconds_left
from gpuflow.core.store import Store, require_writable
from gpuflow.core.units import duration
from gpuflow.infra.targets.registry import backend_of


def check_targets(job: Job) -> None:
    """Refuse what no zone could give, and limits that could not be kept. It needs no network."""
    for path, config in job.targets().items():
        backend = backend_of(config.kind)
        backend.check(path, job, config)
        seconds, limit = seconds_left(job, backend.hourly_cost(config))
        if config.is_rented and seconds <= SHORTEST_RENTAL_SECONDS:
            raise BadInput(
                f"limits.{limit} leaves {duration(seconds)} for {path}, which is too short for "
                "a machine to boot in. Raise it."
            )


def check_installed(job: Job) -> None:
    for config in job.targets().values():
        backend_of(config.kind).check_installed()


def check_access(job: Job) -> None:
    for path, config in job.targets().items():
        try:
            backend_of(config.kind).check_access(job, config)
        except TryAgain:
            raise
        except GpuflowError as error:
            raise BadInput(f"{path}: {error}") from None


def check_detaching(job: Job, store: Store) -> None:
    check_targets(job)
    require_writable(store)
    for config in job.targets().values():
        backend = backend_of(config.kind)
        seconds = seconds_left(job, backend.hourly_cost(config))[0]
        backend.check_detaching(job, config, store, seconds)
