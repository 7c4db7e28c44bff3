"""Ends a store's abandoned runs, and tells Prefect and their teams."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed

from gpuflow.core.errors import GpuflowError, MayBeRunning, describe
from gpuflow.core.job.retraining import Notify
from gpuflow.core.progress import note
from gpuflow.core.run.record import RunRecord, find_record
from gpuflow.core.run.run import Run
from gpuflow.core.store import Store, known_store_id, open_store, require_store
from gpuflow.infra.lifecycle.reaper import Reaped, reap
from gpuflow.tasks.reporting import log_to_mlflow, notify_outcome, publish, tell


def reap_store(
    location: str | None, store_id: str | None, recover: Callable[[str], object]
) -> list[str]:
    """End a store's abandoned runs and return their ids. Raise MayBeRunning after trying all."""
    try:
        store = open_store(location)
        if store_id and known_store_id(store) != store_id:
            raise GpuflowError("this worker sees another store there than the one deployed")
        require_store(store)
        reaped = [each if each.is_lost else _published(store, each) for each in reap(store, True)]
    except Exception as error:
        text = f"The runs in {location} cannot be listed, so some may be left: {describe(error)}"
        tell("may-still-be-billing", "reaper", text, {}, None)
        raise MayBeRunning(text) from None
    # Last, as it takes minutes, and other runs' machines may be idle.
    for run_id in [each.run_id for each in reaped if each.is_lost]:
        try:
            recover(run_id)
        except MayBeRunning as error:
            reaped.append(Reaped(run_id, str(error)))
        except GpuflowError as error:
            # The run has recorded and reported that itself.
            note(f"{run_id} could not be recovered: {error}")
    if problems := [f"{each.run_id}: {each.error}" for each in reaped if each.error]:
        raise MayBeRunning("\n".join(problems))
    if not reaped:
        note(f"There are no abandoned runs in {store.location}")
    return [each.run_id for each in reaped if not each.is_lost]


def _published(store: Store, reaped: Reaped) -> Reaped:
    """Report a reaped run. A failure to do so is added to that run's error, and stops nothing."""
    note(f"{reaped.run_id}: {reaped.error}" if reaped.error else f"Ended {reaped.run_id}")
    record, notify, problems = None, None, [reaped.error] if reaped.error else []
    try:
        # An orphan has no record.
        if record := find_record(store, reaped.run_id):
            # Only this section, and only its known keys, so that the rest of the job cannot fail.
            if stored := record.job.get("notify"):
                notify = Notify(**{key: stored[key] for key in Notify.model_fields})
            if reaped.was_running and record.status in ("completed", "rejected"):
                _as_owner(store, record.run_id, lambda run: publish(run, None))
            elif reaped.was_running and record.status != "running":
                notify_outcome(record, notify, None)
                if record.job.get("mlflow"):
                    _as_owner(store, record.run_id, log_to_mlflow)
            _close_flow_run(record)
    except Exception as error:
        note(f"{reaped.run_id}: {describe(error)}")
        problems += [] if describe(error) in problems else [describe(error)]
    if reaped.error:
        name = record.name if record else "reaper"
        tell("may-still-be-billing", name, reaped.error, {"run_id": reaped.run_id}, notify)
    return replace(reaped, error="\n".join(problems) or None)


def _as_owner(store: Store, run_id: str, work: Callable[[Run], None]) -> None:
    run = Run.take(store, run_id, "reap")
    with run.lease:
        work(run)


def _close_flow_run(record: RunRecord) -> None:
    """End the Prefect flow run of a vanished worker, which would hold its deployment's slot."""
    if record.flow_run_id is None:
        return
    # It may have run under another Prefect server, or have been deleted there.
    with suppress(ObjectNotFound), get_client(sync_client=True) as client:
        state = client.read_flow_run(UUID(record.flow_run_id)).state
        # One that is scheduled again holds no slot, and will resume the run.
        if state is not None and not state.is_final() and not state.is_scheduled():
            end = Cancelled if state.is_cancelling() else Crashed
            client.set_flow_run_state(UUID(record.flow_run_id), end(message=record.error))
