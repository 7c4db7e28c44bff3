"""Checks a job's targets before anything is created."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from gpuflow.core.errors import BadInput, TryAgain
from gpuflow.core.job.fields import TargetSection
from gpuflow.core.job.schema import Job
from gpuflow.core.progress import note
from gpuflow.core.run.budget import SHORTEST_RENTAL_SECONDS, seconds_left
from gpuflow.core.store import Store, require_writable
from gpuflow.core.units import duration
from gpuflow.infra.targets.base import Unsupported
from gpuflow.infra.targets.checks import CheckResult
from gpuflow.infra.targets.completion import with_machines
from gpuflow.infra.targets.registry import all_backends, backend_of


def check_targets(job: Job) -> None:
    """Refuse what no zone could give, and limits that could not be kept. It needs no network."""
    job = with_machines(job)
    for path, config in job.targets().items():
        backend = backend_of(config.kind)
        backend.check(path, job, config)
        seconds, limit = seconds_left(job, backend.hourly_cost(config))
        if config.is_rented and seconds <= SHORTEST_RENTAL_SECONDS:
            raise BadInput(
                f"limits.{limit} leaves {duration(seconds)} for {path}, which is too short for "
                "a machine to boot in. Raise it."
            )


def why_not_warm(job: Job) -> str | None:
    for path, config in job.targets().items():
        try:
            backend_of(config.kind).check_warm(config)
        except Unsupported as error:
            return f"{path} cannot be kept warm, as {error}"
    return None


def check_installed(job: Job) -> None:
    for config in job.targets().values():
        backend_of(config.kind).check_installed()


def installed_targets() -> Iterator[str]:
    for kind, backend in all_backends().items():
        with suppress(BadInput):
            backend.check_installed()
            yield kind


def target_results(job: Job, config: TargetSection, is_thorough: bool) -> Iterator[CheckResult]:
    return backend_of(config.kind).check_access(job, config, is_thorough)


def check_access(job: Job) -> None:
    """Make the cheap checks of every target. A lack of quota is an error only if all lack it."""
    refusals, passed = {}, []
    for path, config in job.targets().items():
        # The dearer machines for one GPU are in the same account as the cheapest.
        if (account := config.model_dump(exclude={"machine", "gpu", "price", "zones"})) in passed:
            continue
        for each in target_results(job, config, is_thorough=False):
            if each.has_failed and not each.is_capacity:
                raise (TryAgain if each.is_transient else BadInput)(f"{path}: {each.text}")
            if each.has_failed:
                refusals[path] = f"{path}: {each.text}"
            elif each.status == "warning" and not each.is_capacity:
                note(f"{path} {each.name}: {each.text}")
        if path not in refusals and (account.get("region") or account.get("location")):
            passed.append(account)
    if len(refusals) == len(job.targets()):
        raise BadInput("\n".join(refusals.values()))


def check_detaching(job: Job, store: Store) -> None:
    check_targets(job)
    require_writable(store)
    for config in job.targets().values():
        backend = backend_of(config.kind)
        seconds = seconds_left(job, backend.hourly_cost(config))[0]
        backend.check_detaching(job, config, store, seconds)
