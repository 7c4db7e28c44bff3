"""Ends a store's abandoned runs, and tells Prefect and their teams."""

from __future__ import annotations

from contextlib import suppress
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.states import Cancelled, Crashed

from gpuflow.core.errors import GpuflowError, MayBeRunning, describe
from gpuflow.core.job.schema import job_from
from gpuflow.core.progress import note
from gpuflow.core.run.record import RunRecord, find_record
from gpuflow.core.store import Store, known_store_id, open_store
from gpuflow.infra.lifecycle.teardown import Reaped, reap
from gpuflow.tasks.notifications import notify_outcome, tell


def reap_store(location: str | None, store_id: str | None) -> list[str]:
    """Returns what it has ended. Raises MayBeRunning once it has tried all."""
    try:
        store = open_store(location)
        if store_id and known_store_id(store) != store_id:
            raise GpuflowError("this worker sees another store there than the one deployed")
        reaped = [_told(store, each) for each in reap(store)]
    except Exception as error:
        text = f"The runs in {location} cannot be listed, so none was ended: {describe(error)}"
        tell("may-still-be-billing", "reaper", text, {}, None)
        raise MayBeRunning(text) from None
    if problems := [f"{each.run_id}: {each.error}" for each in reaped if each.error]:
        raise MayBeRunning("\n".join(problems))
    if not reaped:
        note(f"There are no abandoned runs in {store.location}")
    return [each.run_id for each in reaped]


def _told(store: Store, reaped: Reaped) -> Reaped:
    note(f"{reaped.run_id}: {reaped.error}" if reaped.error else f"Ended {reaped.run_id}")
    record, notify = None, None
    # A stray has no record, and a damaged one must not keep the other runs from being ended.
    with suppress(Exception):
        record = find_record(store, reaped.run_id)
        notify = job_from(record.job).notify if record else None
    if reaped.error:
        name = record.name if record else "reaper"
        tell("may-still-be-billing", name, reaped.error, {"run_id": reaped.run_id}, notify)
    if record:
        _close_flow_run(record)
        if reaped.was_running:
            notify_outcome(record, notify, None)
    return reaped


def _close_flow_run(record: RunRecord) -> None:
    """One whose worker has vanished stays Running, and holds its deployment's only slot."""
    # It may have run under another Prefect server, or have been deleted there.
    with suppress(Exception), get_client(sync_client=True) as client:
        state = client.read_flow_run(UUID(record.flow_run_id)).state
        if state is not None and not state.is_final():
            end = Cancelled if state.is_cancelling() else Crashed
            client.set_flow_run_state(UUID(record.flow_run_id), end(message=record.error))
