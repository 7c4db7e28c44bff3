"""Deletes what a cloud lists with a store's tag, and no run or cluster of that store has."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gpuflow.core import clock
from gpuflow.core.errors import describe
from gpuflow.core.run.cluster import cluster_ids
from gpuflow.core.run.lease import LeaseHeld, current_claim
from gpuflow.core.run.record import find_record
from gpuflow.core.run.run import Run
from gpuflow.core.store import Store, keys, store_id
from gpuflow.infra.targets.billing.accounts import Session, place_keys, read_place
from gpuflow.infra.targets.billing.sweep import sweep
from gpuflow.infra.targets.billing.vendor import DEADLINE_TAG, RUN_TAG, STORE_TAG, CloudResource
from gpuflow.infra.targets.registry import session_for


def reap_orphans(store: Store) -> Iterator[tuple[str, str | None]]:
    """Delete cloud resources that no record covers. Yield each one's run, and any error."""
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
    if keys.is_warm_cluster(run_id):
        if run_id in cluster_ids(store):
            return False
        # Its lease shows that it was this store's. It never gets another record.
        if current_claim(store, run_id)[1]:
            clock.current().run(sweep(session, own_id, run_id))
            return True
    record = find_record(store, run_id)
    if record is None:
        # It may belong to a live run in a copy of this store.
        if not all(map(_is_past_deadline, found)):
            return False
        clock.current().run(sweep(session, own_id, run_id, only=_is_past_deadline))
        return True
    if not record.torn_down:
        return False
    run = Run.take(store, run_id, "reap")
    with run.lease:
        # It may have been resumed since, and its new owner have died.
        if run.record.torn_down:
            clock.current().run(sweep(session, own_id, run_id))
        return run.record.torn_down


def _is_past_deadline(found: CloudResource) -> bool:
    deadline = found.tags.get(DEADLINE_TAG, "")
    return clock.now() > (int(deadline) if deadline.isdigit() else math.inf)
