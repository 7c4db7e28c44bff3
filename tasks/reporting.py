"""Post-run reporting. None of it may change how the run has ended."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gpuflow.core.errors import describe
from gpuflow.core.progress import note
from gpuflow.core.registry.retention import apply_retention
from gpuflow.core.run.run import Run
from gpuflow.infra.tracking.export import export_run
from gpuflow.tasks.artifacts import attach_summary
from gpuflow.tasks.notifications import notify_outcome
from gpuflow.tasks.secrets import tracking_uri


def publish(run: Run, unconfirmed: str | None) -> None:
    """In order of urgency, since a cancelled run may be killed within seconds."""
    job, record = run.job, run.record
    notify_outcome(record, job.notify, unconfirmed)
    attach_summary(record)
    if job.mlflow and record.status in ("completed", "rejected", "failed"):
        with _tolerated("The run could not be logged to MLflow"):
            export_run(run, str(tracking_uri(job)))
            run.save()
    if job.retention and record.status in ("completed", "rejected"):
        with _tolerated("Retention has stopped, and the next run will try again"):
            apply_retention(run.store, job.name, job.retention.runs)


@contextmanager
def _tolerated(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        note(f"{consequence}: {describe(error)}")
