"""Ends runs: the flow's own teardown, `down` and the reaper."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from gpuflow.core.errors import Displaced, MayBeRunning, TryAgain, describe
from gpuflow.core.progress import listening, note
from gpuflow.core.report.page import store_report
from gpuflow.core.result import Status
from gpuflow.core.run.lease import LeaseHeld
from gpuflow.core.run.log import RunLog
from gpuflow.core.run.record import RunRecord, find_record, run_ids
from gpuflow.core.run.run import Run, timed_stage
from gpuflow.core.store import Store
from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.attempts.training import Training
from gpuflow.infra.lifecycle.orphans import reap_orphans

SALVAGE_SECONDS = 300


@dataclass(frozen=True)
class Reaped:
    run_id: str
    error: str | None = None
    # If not, its owner has seen it end, and only teardown was left.
    was_running: bool = False


async def teardown_cluster(cluster: Cluster) -> None:
    """Needs no working store, as an outage there must not leave machines running."""
    run = cluster.run
    if not await asyncio.to_thread(run.lease.is_surely_ours):
        run.lease.raise_if_lost()
        raise TryAgain("The store cannot be reached, and the run may have another owner by now")
    if run.record.placement:
        await _salvage(cluster)
        await cluster.target.teardown()
    _mark_torn_down(run)


def may_be_running(run: Run, error: BaseException) -> MayBeRunning:
    billing = ", and billing" * any(each.hourly_cost != 0 for each in run.record.rentals)
    return MayBeRunning(
        f"Teardown of {run.id} is not confirmed: {describe(error)}\n"
        f"Something may still be running{billing}. "
        f"End it with `gpuflow down {run.id} --store {run.store.location}`."
    )


def needs_ending(record: RunRecord) -> bool:
    return record.status == "running" or not record.torn_down


def down(store: Store, run_id: str, forget: bool = False) -> None:
    """End a run, even if it has a live owner."""
    _end(
        Run.take(store, run_id, "down", force=True), "cancelled", "Ended by `gpuflow down`", forget
    )


def reap(store: Store) -> Iterator[Reaped]:
    """End every run that is not over and has no live owner. One's trouble spares no other."""
    for run_id in run_ids(store):
        was_running = False
        try:
            if (record := find_record(store, run_id)) is None or not needs_ending(record):
                continue
            was_running = record.status == "running"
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
    _end(Run.take(store, run_id, "reap"), "failed", "Its owner vanished, and it was reaped")


def _end(run: Run, status: Status, reason: str, forget: bool = False) -> None:
    log = RunLog()
    try:
        if not needs_ending(run.record):
            return
        if run.record.status == "running":
            run.conclude(status, reason)
        with listening(log), listening(run.record.history), log.storing(run.store, run.id):
            note(reason)
            try:
                with closing(Cluster(run)) as cluster, timed_stage("teardown", run.record.stages):
                    _patiently()(lambda: cluster.wait_regardless(teardown_cluster(cluster)))
            except Displaced:
                raise
            except Exception as error:
                if not forget:
                    raise may_be_running(run, error) from error
                note(f"Forgetting what could not be removed: {describe(error)}")
                _mark_torn_down(run)
            finally:
                run.save()
                store_report(run)
                run.save()
    finally:
        run.lease.release()


def _mark_torn_down(run: Run) -> None:
    record = run.record
    run.budget.end()
    if record.attempt:
        record.attempt.closed = True
    record.torn_down, record.placement, record.setups = True, {}, {}


def _patiently() -> Retrying:
    return Retrying(
        retry=retry_if_exception_type(TryAgain),
        stop=stop_after_attempt(3),
        wait=wait_exponential(),
        reraise=True,
    )


async def _salvage(cluster: Cluster) -> None:
    try:
        async with asyncio.timeout(SALVAGE_SECONDS):
            cluster.nodes = cluster.nodes or await cluster.target.attach()
            if training := Training.left_open(cluster):
                await training.close()
    except Displaced:
        raise
    except Exception as error:
        # Nothing that goes wrong here may stand in the way of teardown.
        reason = "it took too long" if isinstance(error, TimeoutError) else describe(error)
        note(f"What was left on the nodes could not be saved: {reason}")
