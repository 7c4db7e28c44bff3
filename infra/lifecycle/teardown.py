"""Tears down a run's cluster or leaves it warm, and records that."""

from __future__ import annotations

from contextlib import suppress

from gpuflow.core import clock
from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.errors import GpuflowError, MayBeRunning, describe
from gpuflow.core.run.run import Run
from gpuflow.core.store import keys
from gpuflow.infra.lifecycle.cluster import Cluster
from gpuflow.infra.lifecycle.warm import leave_idle
from gpuflow.infra.targets.custody import HoldsOnlyCopy


async def teardown_run(run: Run, cluster: Cluster | None) -> None:
    if cluster:
        if not (run.warm_seconds and await leave_idle(run, cluster)):
            await release(run, cluster)
            await cluster.confirm_gone()
        # A grant that cannot be taken back still ends with the run's deadline.
        with suppress(GpuflowError, OSError):
            await to_thread_shielded(run.lease.confirm)
            await to_thread_shielded(run.store.revoke, f"{keys.of_run(run.id)}/")
        # A run that has failed may have stored its model first.
        with suppress(GpuflowError, OSError):
            if not run.record.model and await to_thread_shielded(run.has_model):
                run.record.model = run.store.url(run.key(keys.MODEL))
    mark_torn_down(run)


async def release(run: Run, cluster: Cluster) -> None:
    """Remove its machines, which ends the rental."""
    await cluster.teardown()
    if rental := run.record.open_rental:
        rental.ended_at, rental.hourly_cost = clock.now(), cluster.record.hourly_cost


def mark_torn_down(run: Run) -> None:
    if rental := run.record.open_rental:
        rental.ended_at = clock.now()
    run.record.torn_down = True


def may_be_running(run_id: str, store: str, is_billing: bool, error: BaseException) -> MayBeRunning:
    command = f"`gpuflow down {run_id} --store {store}`"
    remedy = (
        f"{command} gives that up" if isinstance(error, HoldsOnlyCopy) else f"End it with {command}"
    )
    return MayBeRunning(
        f"Teardown of {run_id} is not confirmed: {describe(error)}\n"
        f"Something may still be running{', and billing' if is_billing else ''}. {remedy}."
    )
