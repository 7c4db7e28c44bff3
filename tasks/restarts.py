"""Keeps a deployed run going when Prefect's API or the flow's own process is restarted."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import Flow, flow_engine
from prefect._internal.control_listener import get_intent
from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext
from prefect.runtime import flow_run

from gpuflow.core.job.schema import Job, overridden
from gpuflow.core.progress import note
from gpuflow.core.run.lease import current_claim, is_being_worked_on
from gpuflow.core.run.record import find_record, id_prefix, run_ids
from gpuflow.core.run.run import Run
from gpuflow.core.store import open_store


def renew_slot_leniently(flow: Flow[Any, Any]) -> None:
    """Prefect stops a flow whose slot it cannot renew, and its server forgets slots at a restart.

    It has no setting for that, so its renewal is replaced, for this flow alone.
    """
    usual = vars(flow_engine)["maintain_concurrency_lease"]

    def maintain(lease: UUID, seconds: float, **options: Any) -> Any:
        context = FlowRunContext.get()
        if context and context.flow and context.flow.fn is flow.fn:
            return _renewing(lease, seconds)
        return usual(lease, seconds, **options)

    vars(flow_engine)["maintain_concurrency_lease"] = maintain


@contextmanager
def _renewing(lease: UUID, seconds: float) -> Iterator[None]:
    def renew() -> None:
        while not has_ended.is_set():
            with suppress(Exception), get_client(sync_client=True) as client:
                client.renew_concurrency_lease(lease, seconds)
            has_ended.wait(seconds / 5)

    has_ended, context = threading.Event(), contextvars.copy_context()
    threading.Thread(target=context.run, args=(renew,), daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def will_start_again() -> bool:
    """Whether this process is being ended only to be replaced, as when its pod is evicted."""
    return get_intent() in ("reschedule", "relinquish")


def take_earlier_run(job: Job | Path, overrides: dict[str, Any] | None) -> Run | None:
    """The run that this flow run has begun, if it is being started again."""
    if flow_run.run_count <= 1:
        return None
    job = overridden(job if isinstance(job, Job) else Job.load(job), overrides)
    store = open_store(job.store)
    ids = (each for each in reversed(run_ids(store)) if each.startswith(id_prefix(job.name)))
    records = filter(None, (find_record(store, each) for each in ids))
    if (run_id := next((r.run_id for r in records if r.began_in == flow_run.id), None)) is None:
        return None
    note(f"This flow run was started again, and joins {run_id}")
    # Our own earlier process may be gone with its lease still valid. Anyone else is waited for.
    while (claim := current_claim(store, run_id)[1]) and claim.purpose != "run":
        if not is_being_worked_on(store, run_id):
            break
        time.sleep(store.poll_seconds)
    return Run.take(store, run_id, "run", force=True)
