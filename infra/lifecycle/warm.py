"""Leaves a cluster idle after a run, and hands it to the next run with the same target.

A cluster passes from idle to a run only under its own lease, so no two runs can both take it.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from gpuflow.core import clock
from gpuflow.core.concurrency import on_all, to_thread_shielded
from gpuflow.core.errors import GpuflowError, Superseded, describe
from gpuflow.core.job.schema import Job
from gpuflow.core.progress import note
from gpuflow.core.run.budget import seconds_left
from gpuflow.core.run.cluster import (
    ClusterRecord,
    KeepAlive,
    cluster_ids,
    find_cluster,
    save_cluster,
)
from gpuflow.core.run.lease import Lease, LeaseHeld
from gpuflow.core.run.run import Run
from gpuflow.core.store import Store, keys
from gpuflow.core.units import dollars, duration
from gpuflow.infra.lifecycle.cluster import Cluster
from gpuflow.infra.remote.commands import run_checked, script
from gpuflow.infra.remote.node import BULK_SECONDS, Node
from gpuflow.infra.targets.base import NO_OWNER
from gpuflow.infra.targets.registry import backend_of
from gpuflow.training.formats.files import FormatError, NewerFormatError

# For how long a rented cluster takes further runs as long as its first.
LIFE_SECONDS = 24 * 3600
# With less left, it might end itself before a run has reached it.
_SHORTEST_SECONDS = 3


def new_cluster_id() -> str:
    return keys.WARM_PREFIX + secrets.token_hex(5)


def new_keep_alive(run: Run, deadline: float | None) -> KeepAlive:
    config = list(run.job.targets().values())[run.record.choice]
    warmth = KeepAlive(run_id=run.id, seconds=run.warm_seconds)
    if deadline and config.is_rented:
        latest = clock.now() + backend_of(config.kind).longest_seconds(config)
        warmth.expires_at = min(deadline + LIFE_SECONDS + run.warm_seconds, latest)
    return warmth


def warm_clusters_for(store: Store, job: Job) -> Iterator[tuple[ClusterRecord, int]]:
    """Yield the warm clusters that the job could take now, each with its target's index."""
    for name in filter(keys.is_warm_cluster, cluster_ids(store)):
        with suppress(FormatError, NewerFormatError):
            if found := _fitting(store, name, job):
                yield found


def take_warm_cluster(run: Run) -> ClusterRecord | None:
    for seen, _ in () if run.record.rehearsal else warm_clusters_for(run.store, run.job):
        with suppress(LeaseHeld), Lease.take(run.store, seen.id, "run") as lease:
            # Read again, as another run may have taken it meanwhile.
            if found := _fitting(run.store, seen.id, run.job):
                return _take(run, *found, lease)
    return None


async def clear_earlier_run(cluster: Cluster, nodes: list[Node]) -> None:
    """Remove the files that the last run has left on a warm cluster's nodes."""

    async def clear(node: Node) -> None:
        argv, stdin = ["sh", "-s", "--", node.folder], script("clear_folder.sh")
        doing = "removing the last run's files"
        await run_checked(node, argv, doing, stdin=stdin, timeout=BULK_SECONDS)

    if (warmth := cluster.record.warmth) and warmth.left_by:
        await on_all(nodes, clear)
        warmth.left_by = None
        cluster.save()


async def leave_idle(run: Run, cluster: Cluster) -> bool:
    """Leave the cluster warm. Return False if its machines might not end by themselves."""
    record, rental = cluster.record, run.record.rentals[-1]
    await cluster.end_attempt()
    if record.is_idle or not record.warmth:
        return record.is_idle
    try:
        deadline = _end_of_idling(run, record, since=rental.ended_at or clock.now())
        nodes = cluster.nodes or await cluster.target.attach()
        if not nodes or len(nodes) < len(run.record.nodes):
            raise GpuflowError("not all of them answer")
        await on_all(nodes, lambda node: node.end_processes())
        await cluster.target.keep_until(nodes, deadline)
        await to_thread_shielded(run.store.delete, run.key(keys.ATTEMPTS))
        # From the moment that this is stored, the cluster may be another run's.
        idle = record.warmth.model_copy(update={"is_idle": True})
        await to_thread_shielded(run.lease.confirm)
        changes = {"deadline": deadline, "warmth": idle, "detaches": False}
        await to_thread_shielded(save_cluster, run.store, record.model_copy(update=changes))
    except Superseded:
        raise
    except (GpuflowError, OSError) as error:
        note(f"The machines are not kept warm: {describe(error)}")
        return False
    record.deadline, record.warmth, cluster.nodes = deadline, idle, []
    rental.ended_at = rental.ended_at or clock.now()
    run.record.warm_until = datetime.fromtimestamp(deadline, UTC)
    price = f", at {dollars(record.hourly_cost)} an hour" if record.hourly_cost != 0 else ""
    note(
        f"{record.id} stays warm for {duration(record.seconds_left)}{price}. The next run with "
        f"this target takes it. `gpuflow down {record.id}` ends it now."
    )
    return True


def _fitting(store: Store, name: str, job: Job) -> tuple[ClusterRecord, int] | None:
    record = find_cluster(store, name)
    if not (record and record.warmth and record.is_idle) or record.seconds_left < _SHORTEST_SECONDS:
        return None
    life = (record.warmth.expires_at or math.inf) - clock.now()
    for choice, config in enumerate(job.targets().values()):
        is_same = _machines(config.model_dump(mode="json")) == _machines(record.settings)
        if is_same and seconds_left(job, record.hourly_cost)[0] <= life:
            target = backend_of(record.kind).open(record, store, NO_OWNER)
            return (record, choice) if target.can_be_taken() else None
    return None


def _machines(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that decide the machines, which a looked-up price does not."""
    return settings | {"price": None}


def _take(run: Run, record: ClusterRecord, choice: int, lease: Lease) -> ClusterRecord:
    assert record.warmth is not None
    config = list(run.job.targets().values())[choice]
    record.hourly_cost = backend_of(config.kind).hourly_cost(config)
    record.deadline = run.budget.begin(record.hourly_cost).deadline
    run.record.choice, run.record.target, run.record.zone = choice, record.kind, record.zone
    run.record.cluster, run.record.warm_until = record.id, None
    run.save()
    own = {"run_id": run.id, "seconds": run.warm_seconds, "is_idle": False}
    record.warmth = record.warmth.model_copy(update=own | {"left_by": record.run_id})
    lease.confirm()
    save_cluster(run.store, record)
    note(f"Taking the warm machines of {record.id}")
    return record


def _end_of_idling(run: Run, record: ClusterRecord, since: float) -> float:
    assert record.warmth is not None
    ends = {"--warm": since + run.warm_seconds, "the cluster's life": record.warmth.expires_at}
    if (most := run.record.job["limits"]["max_cost"]) and record.hourly_cost:
        left = most - (run.record.cost_so_far() or 0)
        ends["limits.max_cost"] = since + left / record.hourly_cost * 3600
    deadline, reason = min((end, reason) for reason, end in ends.items() if end)
    if deadline - clock.now() < _SHORTEST_SECONDS:
        raise GpuflowError(f"{reason} leaves no time for that")
    if reason != "--warm":
        note(f"They cannot stay for {duration(run.warm_seconds)}, as {reason} ends sooner")
    return deadline
