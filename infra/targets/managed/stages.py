"""What the stages after provision come to, when a platform runs the job."""

from __future__ import annotations

from collections.abc import Callable

from gpuflow.core.job.managed import ManagedTarget
from gpuflow.core.job.schema import runs_in_workspace
from gpuflow.core.progress import note
from gpuflow.core.run.run import target_in_use
from gpuflow.core.units import count
from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.targets.cloud.target import Rented
from gpuflow.infra.targets.managed.job import ManagedJob

Stage = Callable[[Cluster], None]


def is_managed(cluster: Cluster) -> bool:
    return isinstance(target_in_use(cluster.run.record), ManagedTarget)


def leave_drivers(cluster: Cluster) -> None:
    note(f"{cluster.run.record.target}: the platform supplies the drivers")


def await_checks(cluster: Cluster) -> None:
    record, job = cluster.run.record, _job(cluster)
    if runs_in_workspace(cluster.run.job):
        note("Nothing to do: a notebook or JAR is run as it is, with no check")
        return
    cluster.wait(job.wait_until_ready())
    for node in record.nodes:
        if (ready := job.reports.ready.get(node.name)) is None:
            # The primary's success ends the others, whatever they have yet to publish.
            note(f"{node.name}: the job succeeded before it had reported")
            continue
        node.address, node.gpus = ready["address"], [gpu["name"] for gpu in ready["gpus"]]
        has = f"{len(node.gpus)} x {node.gpus[0]}, checked" if node.gpus else "no GPU is asked for"
        note(f"{node.name} at {node.address}: {has}")
    processes = count(sum(gpus or 1 for gpus in job.replicas.values()), "process")
    note(f"Training on the {'GPU' if record.device == 'cuda' else 'CPU'}, in {processes}")


def leave_shards(cluster: Cluster) -> None:
    note("Nothing to do: each replica reads its own data")


def await_model(cluster: Cluster) -> None:
    cluster.wait(_job(cluster).finish())


def _job(cluster: Cluster) -> ManagedJob:
    assert isinstance(cluster.target, Rented)
    assert isinstance(cluster.target.site, ManagedJob)
    return cluster.target.site
