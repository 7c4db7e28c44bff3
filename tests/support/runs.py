"""Runs that never trained, for what is decided from their records."""

from datetime import UTC, datetime

from gpuflow.core.job.schema import job_from
from gpuflow.core.run.lease import Lease
from gpuflow.core.run.record import RunRecord, new_run_id
from gpuflow.core.run.run import Run


def made_up_record(sections=None, **fields):
    job = job_from({"name": "test", "data": {"source": "sklearn:digits"}, **(sections or {})})
    known = {"run_id": new_run_id(job.name), "name": job.name, "started_at": datetime.now(UTC)}
    return RunRecord(**known, target="local", job=job.model_dump(mode="json"), **fields)


def made_up_run(store, sections=None, **fields):
    record = made_up_record(sections, **fields)
    return Run(store, record, Lease.take(store, record.run_id, "run"))
