"""Ends runs from outside, for `down` and the reaper, and deletes orphans by their tags."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from gpuflow.core.errors import Displaced, GpuflowError, TryAgain, describe
from gpuflow.core.progress import listening, note
from gpuflow.core.report.page import store_report
from gpuflow.core.result import Status
from gpuflow.core.run.cluster import ClusterRecord, cluster_ids, find_cluster
from gpuflow.core.run.lease import Lease, LeaseHeld
from gpuflow.core.run.log import RunLog
from gpuflow.core.run.record import RunRecord, find_record, load_record, run_ids
from gpuflow.core.run.run import Run, timed_stage
from gpuflow.core.store import Store, keys, store_id
from gpuflow.infra.lifecycle.cluster import Cluster
from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.infra.lifecycle.finish import pass_verdict, take_scores
from gpuflow.infra.lifecycle.teardown import mark_torn_down, may_be_running, teardown_run
from gpuflow.infra.targets.cloud.accounts import Session, place_keys, read_place
from gpuflow.infra.targets.cloud.contract import DEADLINE_TAG, RUN_TAG, STORE_TAG, CloudResource
from gpuflow.infra.targets.cloud.sweep import sweep
from gpuflow.infra.targets.registry import session_for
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
    # It is detached and has lost a node, and was left for the caller to recover.
    is_lost: bool = False


@dataclass(frozen=True)
class _Order:
    command: str
    # For a run that is still running.
    status: Status
    reason: str
    displaces_owner: bool = False
    forgets: bool = False
    leaves_lost: bool = False


_REAP = _Order("reap", "failed", "Its owner vanished, and it was reaped")
# How long `down` gives the nodes to store what they hold.
_DOWN_SECONDS = 300


class _Spared(Exception):
    """A detached run that is alive."""


class _Lost(Exception):
    """A detached run that another attempt could finish."""


def down(store: Store, run_id: str, forget: bool = False) -> None:
    """End a run, even if it has a live owner."""
    has_cluster = run_id in cluster_ids(store)
    if has_cluster or _needs_ending(load_record(store, run_id)):
        _end(store, run_id, _Order("down", "cancelled", "Ended by `gpuflow down`", True, forget))


def reap(store: Store, leaves_lost: bool = False) -> Iterator[Reaped]:
    """End every run that is not over and has no live owner, unless it is detached and alive.

    A failure in one run is reported, and does not stop the others.
    """
    clusters = cluster_ids(store)
    for run_id in sorted({*run_ids(store), *clusters}):
        was_running = False
        try:
            record = (_readable_record if run_id in clusters else find_record)(store, run_id)
            if run_id not in clusters and not (record and _needs_ending(record)):
                continue
            was_running = record is not None and record.status == "running"
            _end(store, run_id, replace(_REAP, leaves_lost=leaves_lost))
        except (LeaseHeld, Displaced, _Spared):
            continue
        except _Lost:
            yield Reaped(run_id, is_lost=True)
        except Exception as error:
            yield Reaped(run_id, describe(error), was_running)
        else:
            yield Reaped(run_id, None, was_running)
    for name, problem in reap_orphans(store):
        yield Reaped(name, problem)


def reap_run(store: Store, run_id: str) -> None:
    """Raises LeaseHeld if it has a live owner."""
    with suppress(_Spared):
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
    with listening(log.hear), listening(record.history.hear), closing(RunContext(run)) as context:
        may_finish = record.status == "running" and not order.displaces_owner
        if may_finish and record.detached and context.borrowed:
            _raise_unless_over(context, order)
        with log.storing(run.store, run.id):
            try:
                reason = (_read_outcome(context) if may_finish else None) or order.reason
                if not (may_finish and record.is_trained):
                    note(reason)
                try:
                    _teardown(context, order)
                finally:
                    if may_finish:
                        _finish_if_trained(context)
                    if record.status == "running":
                        run.conclude(order.status, reason)
            finally:
                run.save()
                store_report(run)
                run.save()


def _raise_unless_over(context: RunContext, order: _Order) -> None:
    outlook = _patiently(lambda: context.wait_regardless(context.cluster.outlook(True)))()
    if outlook.state == "running":
        raise _Spared
    if outlook.state == "unknown" and order.leaves_lost and not context.run.record.is_trained:
        raise _Lost


def _read_outcome(context: RunContext) -> str | None:
    """Of training that has ended by itself. Returns why it has failed, if it has."""
    try:
        if context.join_if("succeeded", "failed"):
            context.wait_regardless(context.cluster.follower.follow())
            context.run.record.is_trained = True
            context.run.save()
    except Displaced:
        raise
    except GpuflowError as error:
        # Teardown goes ahead whatever it is.
        return describe(error)
    return None


def _teardown(context: RunContext, order: _Order) -> None:
    run = context.run
    if context.borrowed and order.displaces_owner:
        context.cluster.follower.salvage_seconds = _DOWN_SECONDS
    try:
        with timed_stage("teardown", run.record.stages):
            _patiently(lambda: context.wait_regardless(teardown_run(run, context.borrowed)))()
    except Displaced:
        raise
    except Exception as error:
        if not order.forgets:
            note(f"Teardown has failed: {describe(error)}")
            raise may_be_running(run.id, run.store.location, run.record.is_billed, error) from error
        note(f"Forgetting what could not be removed: {describe(error)}")
        run.store.delete(keys.cluster(run.id))
        mark_torn_down(run)


def _finish_if_trained(context: RunContext) -> None:
    run, record = context.run, context.run.record
    # Teardown may have stored the model, which is all of the work unless a script scores it.
    if not record.is_trained and (
        record.job.get("evaluate", {}).get("script") or not run.has_model()
    ):
        return
    record.is_trained = True
    try:
        with timed_stage("evaluate", record.stages):
            take_scores(run)
            pass_verdict(context)
    except (Displaced, TryAgain):
        raise
    except GpuflowError as error:
        run.conclude("failed", describe(error))
        note(describe(error))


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


def reap_orphans(store: Store) -> Iterator[tuple[str, str | None]]:
    """Yields each run whose leftovers it has deleted, or with an error what it could not."""
    for key in place_keys(store):
        try:
            session, own_id = session_for(read_place(store, key)), store_id(store)
            found = _tagged(session, own_id)
        except Exception as error:
            remedy = f"If that account is gone for good, delete {store.url(key)}."
            yield key, f"{describe(error)}\n{remedy}"
            continue
        for run_id in sorted({each.tags.get(RUN_TAG, "") for each in found} - {""}):
            try:
                theirs = [each for each in found if each.tags.get(RUN_TAG) == run_id]
                if _reap_orphan(store, session, own_id, run_id, theirs):
                    yield run_id, None
            except LeaseHeld:
                continue
            except Exception as error:
                yield run_id, describe(error)


def _tagged(session: Session, own_id: str) -> list[CloudResource]:
    return list(session.call_now(lambda account: account.find(STORE_TAG, own_id)))


def _reap_orphan(
    store: Store, session: Session, own_id: str, run_id: str, found: list[CloudResource]
) -> bool:
    record = find_record(store, run_id)
    if record is None:
        # It may belong to a live run in a copy of this store.
        if not all(map(_is_past_deadline, found)):
            return False
        asyncio.run(sweep(session, own_id, run_id, only=_is_past_deadline))
        return True
    if not record.torn_down:
        return False
    run = Run.take(store, run_id, "reap")
    try:
        # It may have been resumed since, and its new owner have died.
        if run.record.torn_down:
            asyncio.run(sweep(session, own_id, run_id))
        return run.record.torn_down
    finally:
        run.lease.release()


def _is_past_deadline(found: CloudResource) -> bool:
    deadline = found.tags.get(DEADLINE_TAG, "")
    return time.time() > (int(deadline) if deadline.isdigit() else math.inf)
