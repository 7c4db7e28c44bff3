"""Deploys jobs to a work pool, whose workers may be on other machines."""

from __future__ import annotations

from typing import Any, cast
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.objects import WorkPool
from prefect.deployments.runner import DeploymentApplyError, RunnerDeployment
from prefect.exceptions import ObjectNotFound, PrefectHTTPStatusError
from prefect.settings import PREFECT_API_URL, temporary_settings

from gpuflow.core.errors import BadInput, GpuflowError
from gpuflow.core.job.fields import is_url
from gpuflow.core.job.problems import suggestion
from gpuflow.core.job.schema import Job
from gpuflow.core.progress import note
from gpuflow.core.store import store_of
from gpuflow.data.bundle import store_bundle
from gpuflow.data.checks import outside_locations
from gpuflow.deployments.building import reaper_deployment, stores_of, training_deployment
from gpuflow.deployments.pool_limits import (
    require_gpuflow_in_image,
    variables_of,
    with_time_for,
    with_time_to_reap,
)
from gpuflow.flows.api import existing_api
from gpuflow.tasks.reporting import check_notify


def deploy_jobs(
    jobs: list[Job], pool_name: str, variables: dict[str, Any], reap_seconds: float
) -> None:
    if (url := existing_api()) is None:
        raise BadInput(
            "Workers need a Prefect server. Set PREFECT_API_URL, or use `gpuflow serve` instead."
        )
    with temporary_settings({PREFECT_API_URL: url}):
        pool = _pool(pool_name)
        _check_variables(pool, variables)
        for job in jobs:
            _check_store(job, pool)
            check_notify(job)
            _note_needs(job)
        require_gpuflow_in_image(pool, variables)
        for_jobs = [with_time_for(job, pool, variables) for job in jobs]
        options = {"work_pool_name": pool.name, "job_variables": with_time_to_reap(pool, variables)}
        # The reapers first, so that no job is ever deployed without one.
        deployments = [reaper_deployment(each, reap_seconds, **options) for each in stores_of(jobs)]
        for job, own in zip(jobs, for_jobs, strict=True):
            bundle = store_bundle(job, store_of(job))
            deployments.append(training_deployment(job, bundle, **options | {"job_variables": own}))
        for deployment in deployments:
            try:
                _apply(deployment)
            except (DeploymentApplyError, PrefectHTTPStatusError) as error:
                cause = error.__cause__ if isinstance(error, DeploymentApplyError) else error
                if isinstance(cause, PrefectHTTPStatusError) and cause.response.is_client_error:
                    raise BadInput(f"Prefect has refused {deployment.full_name}: {error}") from None
                raise GpuflowError(
                    f"Prefect has failed to save {deployment.full_name}: {error}\n"
                    "It is safe to deploy again."
                ) from None


def _apply(deployment: RunnerDeployment) -> None:
    # With no pull step, a worker would copy all of its working folder for each run.
    stay = {"prefect.deployments.steps.set_working_directory": {"directory": "."}}
    saved = cast(UUID, deployment.apply())
    with get_client(sync_client=True) as client:
        client.update_deployment(saved, DeploymentUpdate(pull_steps=[stay]))


def _pool(name: str) -> WorkPool:
    with get_client(sync_client=True) as client:
        try:
            return client.read_work_pool(name)
        except ObjectNotFound:
            hint = suggestion(name, [each.name for each in client.read_work_pools()])
            remedy = hint or f" Create it: prefect work-pool create {name} --type process"
            raise BadInput(f"--pool: Prefect has no work pool {name}.{remedy}") from None


def _check_variables(pool: WorkPool, variables: dict[str, Any]) -> None:
    """Refuse a job variable that the pool does not have, which Prefect would silently ignore."""
    known = variables_of(pool)
    for name in variables.keys() - known.keys():
        raise BadInput(
            f"The {pool.type} pool {pool.name} has no job variable {name}."
            f"{suggestion(name, known)} It has {', '.join(known) or 'none'}."
        )


def _check_store(job: Job, pool: WorkPool) -> None:
    danger = "so the reaper would not find its runs, nor a later run its champion"
    if job.store is None:
        raise BadInput(
            f"{job.name}: with no `store`, each worker would keep its own, {danger}. "
            "Name a bucket, or a folder that all workers mount."
        )
    if not is_url(job.store) and pool.type != "process":
        raise BadInput(
            f"{job.name}: store is a folder, and each run of a {pool.type} pool has a disk of its "
            f"own, {danger}. Name a bucket."
        )


def _note_needs(job: Job) -> None:
    places = {"store": job.store or "", **outside_locations(job)}
    needs = [f"{place} ({field})" for field, place in places.items() if not is_url(place)]
    references = [*job.environment.secrets.values(), job.mlflow.uri if job.mlflow else ""]
    needs += [f"the variable {each[4:]}" for each in references if each.startswith("env:")]
    if needs:
        note("\n  ".join([f"Every worker of {job.name} needs:", *needs]))
