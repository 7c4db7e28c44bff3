"""Builds the deployment of a job, and that of its store's reaper."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from prefect import Flow
from prefect.deployments.runner import RunnerDeployment
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from gpuflow.core.job.schema import Job
from gpuflow.core.store import Store, require_writable, store_id, store_of
from gpuflow.flows.reaper import reap
from gpuflow.flows.training import train


def training_deployment(job: Job, bundle: str | None = None, **options: Any) -> RunnerDeployment:
    schedule = job.schedule
    return _deployment(
        train,
        job.name,
        schedules=[Cron(schedule.cron, timezone=schedule.timezone)] if schedule else [],
        parameters={"job": job.model_dump(mode="json"), "shipment": bundle},
        description=f"Trains {job.name}. To change fields for one run, give them in `overrides`.",
        **options,
    )


def reaper_deployment(store: Store, every_seconds: float, **options: Any) -> RunnerDeployment:
    own_id = store_id(store)
    return _deployment(
        reap,
        f"store-{own_id}",
        interval=timedelta(seconds=every_seconds),
        parameters={"store": store.location, "store_id": own_id},
        description="Ends the runs whose owners are gone, in the store that its parameters name.",
        **options,
    )


def stores_of(jobs: list[Job]) -> list[Store]:
    stores = {store.location: store for store in (store_of(job) for job in jobs)}
    for store in stores.values():
        require_writable(store)
    return list(stores.values())


def _deployment(flow: Flow[Any, Any], name: str, **options: Any) -> RunnerDeployment:
    # By module, so that a worker needs only gpuflow installed, and no particular folder.
    deployment = RunnerDeployment.from_flow(
        flow, name, concurrency_limit=1, entrypoint_type=EntrypointType.MODULE_PATH, **options
    )
    # An update keeps what is not set: the pause that `serve` leaves, or the pool of a `deploy`.
    deployment.paused = False
    deployment.work_pool_name = options.get("work_pool_name")
    deployment.job_variables = options.get("job_variables", {})
    return deployment
