"""Ends runs from outside: `down`, and the reaper."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from gpuflow.core.errors import Displaced, TryAgain, describe
from gpuflow.core.progress import listening, note
from gpuflow.core.report.page import store_report
from gpuflow.core.result import Status
from gpuflow.core.run.cluster import ClusterRecord, cluster_ids, find_cluster
from gpuflow.core.run.lease import Lease, LeaseHeld
from gpuflow.core.run.log import RunLog
from gpuflow.core.run.record import RunRecord, find_record, load_record, run_ids
from gpuflow.core.run.run import Run, timed_stage
from gpuflow.core.store import Store, keys
from gpuflow.infra.lifecycle.cluster import Cluster
from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.infra.lifecycle.orphans import reap_orphans
from gpuflow.infra.lifecycle.teardown import mark_torn_down, may_be_running, teardown_run
from gpuflow.training.formats.files import FormatError, NewerFormatError

_patiently = retry(
    retry=retry_if_exception_type(TryAgain),
    stop=stop_after_attempt(3),
    wait=wait_exponential(),
    reraise=True,
)


@dataclass(frozen=True)
class Reaped:
    run_id: str
    error: str | None = None
    # If not, its owner has seen it end, and only teardown was left.
    was_running: bool = False


@dataclass(frozen=True)
class _Order:
    command: str
    # For a run that is still running.
    status: Status
    reason: str
    displaces_owner: bool = False
    forgets: bool = False


_REAP = _Order("reap", "failed", "Its owner vanished, and it was reaped")


def down(store: Store, run_id: str, forget: bool = False) -> None:
    """End a run, even if it has a live owner."""
    has_cluster = run_id in cluster_ids(store)
    if has_cluster or _needs_ending(load_record(store, run_id)):
        _end(store, run_id, _Order("down", "cancelled", "Ended by `gpuflow down`", True, forget))


def reap(store: Store) -> Iterator[Reaped]:
    """End every run that is not over and has no live owner.

    A failure in one run is reported, and does not stop the others.
    """
    clusters = cluster_ids(store)
    for run_id in sorted({*run_ids(store), *clusters}):
        was_running = False
        try:
            record = (
                _readable_record(store, run_id)
                if run_id in clusters
                else find_record(store, run_id)
            )
            if run_id not in clusters and not (record and _needs_ending(record)):
                continue
            was_running = record is not None and record.status == "running"
            reap_run(store, run_id)
        except (LeaseHeld, Displaced):
            continue
        except Exception as error:
            yield Reaped(run_id, describe(error), was_running)
        else:
            yield Reaped(run_id, None, was_running)
    for name, problem in reap_orphans(store):
        yield Reaped(name, problem)


def reap_run(store: Store, run_id: str) -> None:
    """Raises LeaseHeld if it has a live owner."""
    _end(store, run_id, _REAP)


def _readable_record(store: Store, run_id: str) -> RunRecord | None:
    try:
        return find_record(store, run_id)
    except (FormatError, NewerFormatError):
        return None


def _needs_ending(record: RunRecord) -> bool:
    return record.status == "running" or not record.torn_down


def _end(store: Store, run_id: str, order: _Order) -> None:
    lease = Lease.take(store, run_id, order.command, force=order.displaces_owner)
    try:
        lease.wait_for_displaced_owner()
        # Read only now, because the last owner may have written until a moment ago.
        if record := _readable_record(store, run_id):
            if _needs_ending(record) or run_id in cluster_ids(store):
                _end_run(Run(store, record, lease), order)
        elif cluster := find_cluster(store, run_id):
            _end_cluster(store, cluster, lease)
            note(f"The cluster of {run_id} is torn down")
            # Raises why the record cannot be read, unless it is simply gone.
            find_record(store, run_id)
    finally:
        lease.release()


def _end_run(run: Run, order: _Order) -> None:
    record, log = run.record, RunLog()
    if record.status == "running":
        run.conclude(order.status, order.reason)
    with listening(log), listening(record.history), log.storing(run.store, run.id):
        note(order.reason)
        try:
            with timed_stage("teardown", record.stages), closing(RunContext(run)) as context:
                _patiently(lambda: context.wait_regardless(teardown_run(run, context.borrowed)))()
        except Displaced:
            raise
        except Exception as error:
            if not order.forgets:
                note(f"Teardown has failed: {describe(error)}")
                raise may_be_running(run.id, run.store.location, record.is_billed, error) from error
            note(f"Forgetting what could not be removed: {describe(error)}")
            run.store.delete(keys.cluster(run.id))
            mark_torn_down(run)
        finally:
            run.save()
            store_report(run)
            run.save()


def _end_cluster(store: Store, record: ClusterRecord, lease: Lease) -> None:
    """For one whose run has no record that can be read."""

    @_patiently
    async def teardown(cluster: Cluster) -> None:
        with closing(cluster.target):
            await cluster.teardown()
            await cluster.confirm_gone()

    try:
        asyncio.run(teardown(Cluster(record, store, lease)))
    except Displaced:
        raise
    except Exception as error:
        raise may_be_running(record.id, store.location, record.hourly_cost != 0, error) from error
