"""Keeps a deployed run going when Prefect's API or the flow's own process is restarted."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal
from prefect.runtime import flow_run

from gpuflow.core import clock
from gpuflow.core.job.schema import Job, overridden
from gpuflow.core.progress import note
from gpuflow.core.run.lease import current_claim, is_being_worked_on
from gpuflow.core.run.record import find_record, id_prefix, run_ids
from gpuflow.core.run.run import Run
from gpuflow.core.store import store_of

_Result = TypeVar("_Result")


# Prefect's engine leases a deployment's slot for so long.
_SLOT_SECONDS = 300


def outliving_slot(work: Callable[[], _Result]) -> _Result:
    """Do work that is safe to repeat, and do it again if Prefect cancels it for a lost slot.

    Prefect cancels a deployed flow, once, if it cannot renew the flow's slot, as after a restart
    of its server. That must not end a training.
    """
    try:
        return work()
    except asyncio.CancelledError:
        context = FlowRunContext.get()
        if not (context and context.flow and context.flow_run and context.flow_run.deployment_id):
            raise
        # A flow's timeout arrives as the same exception.
        if context.flow.timeout_seconds:
            raise
        state = context.flow_run.state
    note("Prefect could not renew this run's slot. The run goes on")
    if state and (slot := state.state_details.deployment_concurrency_lease_id):
        clock.current().repeat(lambda: _renew(slot), _SLOT_SECONDS / 10)
    return work()


def _renew(slot: UUID) -> None:
    with suppress(Exception), get_client(sync_client=True) as client:
        client.renew_concurrency_lease(slot, _SLOT_SECONDS)


def will_start_again(error: BaseException) -> bool:
    """Return whether this process is being ended only to be replaced, as in a pod's eviction."""
    behaviour = os.environ.get("PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR", "").lower()
    if not isinstance(error, TerminationSignal) or behaviour not in ("reschedule", "relinquish"):
        return False
    # A cancel sends the same signal. It comes through the API, so without one it is no cancel.
    with suppress(Exception), get_client(sync_client=True) as client:
        state = client.read_flow_run(UUID(flow_run.id)).state
        return not (state and (state.is_cancelling() or state.is_final()))
    return True


def take_earlier_run(job: Job | Path, overrides: dict[str, Any] | None) -> Run | None:
    """Take the run that this flow run began earlier, if it is being started again."""
    if flow_run.run_count <= 1:
        return None
    job = overridden(job if isinstance(job, Job) else Job.load(job), overrides)
    store = store_of(job)
    ids = (each for each in reversed(run_ids(store)) if each.startswith(id_prefix(job.name)))
    records = filter(None, (find_record(store, each) for each in ids))
    if (run_id := next((r.run_id for r in records if r.began_in == flow_run.id), None)) is None:
        return None
    note(f"This flow run was started again, and joins {run_id}")
    # Our own earlier process may be gone with its lease still valid. Anyone else is waited for.
    while (claim := current_claim(store, run_id)[1]) and claim.purpose != "run":
        if not is_being_worked_on(store, run_id):
            break
        clock.current().sleep(store.poll_seconds)
    return Run.take(store, run_id, "run", force=True)
