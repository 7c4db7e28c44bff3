"""Tells whether a run would only repeat an earlier one."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable

from gpuflow.core.job.schema import Job, runs_in_workspace
from gpuflow.core.registry.versions import Versions
from gpuflow.core.run.record import find_record
from gpuflow.core.store import Store, keys
from gpuflow.training.formats.files import digest_of

# What has no bearing on the model or its verdict, and places whose content counts instead.
_LEFT_OUT = {
    **dict.fromkeys(("store", "limits", "schedule", "retention", "mlflow", "notify"), True),
    "data": {"source", "shard_on"},
    "inputs": {"__all__": {"source"}},
    "environment": {"requirements"},
}


def fingerprint(
    job: Job, data_version: str | None, pretrained: str | None, files: Iterable[bytes]
) -> str | None:
    """Return a digest of the job, its data and its code, or None if a change could go unseen."""
    if data_version is None or runs_in_workspace(job):
        return None
    dumped = job.model_dump(mode="json", exclude=_LEFT_OUT, exclude_defaults=True)  # type: ignore[arg-type]
    settings = json.dumps(dumped, sort_keys=True, ensure_ascii=False)
    if job.train.workdir:
        # A worker may check the same code out into a new folder each time.
        settings = settings.replace(job.train.workdir, "")
    contents = sorted(hashlib.sha256(content).hexdigest() for content in files)
    return digest_of(settings, data_version, pretrained, contents)


def earlier_run(store: Store, name: str, wanted: str) -> str | None:
    """Return the id of a completed or rejected run with this fingerprint, if there is one."""
    ids = [each.run_id for each in Versions(store, name).all() if each.fingerprint == wanted]
    for run_id in (*ids, (store.read(keys.run_without_model(name, wanted)) or b"").decode()):
        record = find_record(store, run_id)
        if record and record.status in ("completed", "rejected"):
            return record.run_id
    return None
