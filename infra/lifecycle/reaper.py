"""Ends runs and warm clusters from outside, for `down` and the reaper."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from gpuflow.core import clock
from gpuflow.core.errors import BadInput, GpuflowError, MayBeRunning, Superseded, TryAgain, describe
from gpuflow.core.progress import listening, note
from gpuflow.core.report.page import store_report
from gpuflow.core.result import Status
from gpuflow.core.run.cluster import (
    ClusterRecord,
    cluster_ids,
    find_cluster,
    last_cluster_of,
    save_cluster,
)
from gpuflow.core.run.lease import Lease, LeaseHeld, current_claim
from gpuflow.core.run.log import RunLog
from gpuflow.core.run.record import RunRecord, find_record, load_record, run_ids
from gpuflow.core.run.run import Run, timed_stage
from gpuflow.core.store import Store, keys
from gpuflow.infra.lifecycle.cluster import Cluster
from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.infra.lifecycle.finish import is_left_to_judge, pass_verdict, take_scores
from gpuflow.infra.lifecycle.orphans import reap_orphans
from gpuflow.infra.lifecycle.teardown import mark_torn_down, may_be_running, teardown_run
from gpuflow.infra.targets.custody import HoldsOnlyCopy
from gpuflow.training.formats.files import FormatError, NewerFormatError

_patiently = retry(
    retry=retry_if_exception_type(TryAgain),
    stop=stop_after_attempt(3),
    wait=wait_exponential(),
    sleep=lambda seconds: clock.current().sleep(seconds),
    reraise=True,
)


@dataclass(frozen=True)
class Reaped:
    run_id: str
    error: str | None = None
    # If not, its owner has seen it end, and only teardown was left.
    was_running: bool = False
    # It is detached and has lost a node, and was left for the caller to recover.
    is_lost: bool = False


@dataclass(frozen=True)
class _Order:
    command: str
    # For a run that is still running.
    status: Status
    reason: str
    supersedes_owner: bool = False
    forgets: bool = False
    leaves_lost: bool = False
    # Is called with a run that this order has ended, while it is still ours.
    on_end: Callable[[Run], None] | None = None


_REAP = _Order("reap", "failed", "Its owner vanished, and it was reaped")
_DOWN = _Order("down", "cancelled", "Ended by `gpuflow down`", supersedes_owner=True)
# How long `down` gives the nodes to store what they hold.
_DOWN_SECONDS = 300


class _Spared(Exception):
    """A detached run that is alive."""


class _Lost(Exception):
    """A detached run that another attempt could finish."""


def down(
    store: Store, name: str, forget: bool = False, on_end: Callable[[Run], None] | None = None
) -> None:
    """End a run or a warm cluster, even if it has a live owner."""
    order = replace(_DOWN, forgets=forget, on_end=on_end)
    if keys.is_warm_cluster(name):
        if name not in cluster_ids(store) and current_claim(store, name)[1] is None:
            raise BadInput(f"There is no cluster {name} in {store.location}")
        # It may pass from one run to the next meanwhile.
        while cluster := find_cluster(store, name):
            if cluster.is_idle:
                _end_idle(store, cluster, order)
            else:
                _end(store, cluster.run_id, order)
            if find_cluster(store, name) == cluster:
                raise TryAgain(f"{name} is torn down, and its record could not be deleted")
        return
    if name in _borrowers(store) or _needs_ending(load_record(store, name)):
        _end(store, name, order)
    if record := _readable_record(store, name):
        end_idle_cluster_of(store, record, order)


def end_idle_cluster_of(store: Store, run: RunRecord, order: _Order = _REAP) -> None:
    """End the warm cluster that the run has left idle, unless another run has taken it."""
    if cluster := last_cluster_of(store, run):
        _end_idle(store, cluster, order)


def reap(
    store: Store, leaves_lost: bool = False, on_end: Callable[[Run], None] | None = None
) -> Iterator[Reaped]:
    """End every run that is not over and has no live owner, unless it is detached and alive.

    A failure in one run is reported, and does not stop the others.
    """
    clusters = _borrowers(store)
    for run_id in sorted({*run_ids(store), *clusters}):
        was_running = False
        try:
            record = (_readable_record if run_id in clusters else find_record)(store, run_id)
            if run_id not in clusters and not (record and _needs_ending(record)):
                continue
            was_running = record is not None and record.status == "running"
            _end(store, run_id, replace(_REAP, leaves_lost=leaves_lost, on_end=on_end))
        except (LeaseHeld, Superseded, _Spared):
            continue
        except _Lost:
            yield Reaped(run_id, is_lost=True)
        except Exception as error:
            yield Reaped(run_id, describe(error), was_running)
        else:
            yield Reaped(run_id, None, was_running)
    for name in filter(keys.is_warm_cluster, cluster_ids(store)):
        try:
            if reap_cluster(store, name):
                yield Reaped(name)
        except Exception as error:
            yield Reaped(name, describe(error))
    for name, problem in reap_orphans(store):
        yield Reaped(name, problem)


def reap_run(store: Store, run_id: str, on_end: Callable[[Run], None] | None = None) -> None:
    """End an abandoned run. Raise LeaseHeld if it has a live owner."""
    with suppress(_Spared):
        _end(store, run_id, replace(_REAP, on_end=on_end))


def reap_cluster(store: Store, name: str) -> bool:
    """End a warm cluster whose idle time is up. Return whether it was ended."""
    cluster = find_cluster(store, name)
    return bool(cluster and cluster.seconds_left <= 0 and _end_idle(store, cluster, _REAP))


def _borrowers(store: Store) -> dict[str, str]:
    """Return the id of each cluster that is in use, by the id of its run."""
    found = {}
    for name in cluster_ids(store):
        if not keys.is_warm_cluster(name):
            found[name] = name
            continue
        # `reap_cluster` reports a record that cannot be read.
        with suppress(FormatError, NewerFormatError):
            if (cluster := find_cluster(store, name)) and not cluster.is_idle:
                found[cluster.run_id] = name
    return found


def _end_idle(store: Store, seen: ClusterRecord, order: _Order) -> bool:
    """End an idle cluster. Return False if a run has it, or has had it since it was seen."""
    if not seen.is_idle:
        return False
    try:
        with Lease.take(store, seen.id, order.command, force=order.supersedes_owner) as lease:
            lease.wait_for_superseded_owner()
            cluster = find_cluster(store, seen.id)
            if not (cluster and cluster.is_idle and cluster.run_id == seen.run_id):
                return False
            # So that no run takes what is half gone. A store that is away must not stop this.
            cluster.deadline = min(cluster.deadline or math.inf, clock.now())
            with suppress(GpuflowError, OSError):
                save_cluster(store, cluster)
            try:
                _end_cluster(store, cluster, lease, order)
            except MayBeRunning as error:
                if not order.forgets:
                    raise
                note(f"Forgetting what could not be removed: {error.__cause__}")
                store.delete(keys.cluster(cluster.id))
    except LeaseHeld:
        return False
    return True


def _readable_record(store: Store, run_id: str) -> RunRecord | None:
    try:
        return find_record(store, run_id)
    except (FormatError, NewerFormatError):
        return None


def _needs_ending(record: RunRecord) -> bool:
    return record.status == "running" or not record.torn_down


def _end(store: Store, run_id: str, order: _Order) -> None:
    with Lease.take(store, run_id, order.command, force=order.supersedes_owner) as lease:
        lease.wait_for_superseded_owner()
        # Read only now, because the last owner may have written until a moment ago.
        if record := _readable_record(store, run_id):
            if _needs_ending(record) or run_id in _borrowers(store):
                _end_run(Run(store, record, lease), order)
        elif cluster := find_cluster(store, _borrowers(store).get(run_id, run_id)):
            _end_cluster(store, cluster, lease, order)
            note(f"The cluster of {run_id} is torn down")
            # Raises why the record cannot be read, unless it is simply gone.
            find_record(store, run_id)


def _end_run(run: Run, order: _Order) -> None:
    record, log = run.record, RunLog()
    # Unless its owner has seen it through teardown, nobody may have been told of its end.
    was_over = record.status != "running" and record.report is not None
    with listening(log.hear), listening(record.history.hear), closing(RunContext(run)) as context:
        may_finish = record.status == "running" and not order.supersedes_owner
        if may_finish and record.detached and context.borrowed:
            _raise_unless_over(context, order)
        with log.storing(run.store, run.id):
            try:
                reason = (_read_outcome(context) if may_finish else None) or order.reason
                if not (may_finish and record.is_trained):
                    note(reason)
                is_held = False
                try:
                    _teardown(context, order)
                except MayBeRunning as doubt:
                    # It stays unfinished, so that whoever gets at its work can finish it.
                    is_held = isinstance(doubt.__cause__, HoldsOnlyCopy)
                    raise
                finally:
                    if may_finish and not is_held:
                        _finish_if_trained(context)
                    if record.status == "running" and not is_held:
                        run.conclude(order.status, reason)
            finally:
                run.save()
                store_report(run)
                run.save()
                if order.on_end and record.status != "running" and not was_over:
                    order.on_end(run)


def _raise_unless_over(context: RunContext, order: _Order) -> None:
    status = _patiently(lambda: context.wait_regardless(context.cluster.probe(True)))()
    if status.phase == "running":
        raise _Spared
    if status.phase == "unknown" and order.leaves_lost and not context.run.record.is_trained:
        raise _Lost


def _read_outcome(context: RunContext) -> str | None:
    """Record how training has ended in our absence. Return the reason if it has failed."""
    try:
        if context.join_if("succeeded", "failed"):
            context.wait_regardless(context.cluster.follower.follow())
            context.run.record.is_trained = True
            context.run.save()
    except Superseded:
        raise
    except GpuflowError as error:
        # Teardown goes ahead whatever it is.
        return describe(error)
    return None


def _teardown(context: RunContext, order: _Order) -> None:
    run = context.run
    # Only a run that was left to end by itself still has somebody who wants its machines.
    if order.supersedes_owner or not run.record.detached:
        run.warm_seconds = 0
    if context.borrowed:
        _apply(order, context.cluster)
    try:
        with timed_stage("teardown", run.record.stages):
            _patiently(lambda: context.wait_regardless(teardown_run(run, context.borrowed)))()
    except Superseded:
        raise
    except Exception as error:
        if not order.forgets:
            note(f"Teardown has failed: {describe(error)}")
            raise may_be_running(run.id, run.store.location, run.record.is_billed, error) from error
        note(f"Forgetting what could not be removed: {describe(error)}")
        run.store.delete(keys.cluster(context.cluster.record.id if context.borrowed else run.id))
        mark_torn_down(run)


def _apply(order: _Order, cluster: Cluster) -> None:
    cluster.target.is_attended = cluster.follower.gives_up_work = order.supersedes_owner
    if order.supersedes_owner:
        cluster.follower.salvage_seconds = _DOWN_SECONDS


def _finish_if_trained(context: RunContext) -> None:
    run, record = context.run, context.run.record
    # Teardown may have stored the model.
    if not is_left_to_judge(run):
        return
    record.is_trained = True
    try:
        with timed_stage("evaluate", record.stages):
            take_scores(run)
            pass_verdict(context.run, context.score_champion)
    except (Superseded, TryAgain):
        raise
    except GpuflowError as error:
        run.conclude("failed", describe(error))
        note(describe(error))


def _end_cluster(store: Store, record: ClusterRecord, lease: Lease, order: _Order) -> None:
    """Tear down a cluster that is idle, or whose run has no readable record."""

    async def teardown() -> None:
        cluster = Cluster(record, store, lease)
        _apply(order, cluster)
        with closing(cluster.target):
            await cluster.teardown()
            await cluster.confirm_gone()

    try:
        _patiently(lambda: clock.current().run(teardown()))()
    except Superseded:
        raise
    except Exception as error:
        raise may_be_running(record.id, store.location, record.hourly_cost != 0, error) from error
