"""Has a run logged to MLflow, after teardown, where an outage costs neither money nor the run."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from gpuflow.core.errors import BadInput
from gpuflow.core.job.retraining import REFERENCE
from gpuflow.core.job.schema import Job
from gpuflow.core.progress import note, tolerated
from gpuflow.core.run.run import Run
from gpuflow.core.store import keys
from gpuflow.training.formats.events import redactor

# MLflow's own retries last minutes.
_PATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "60"}
PROGRAM = [sys.executable, "-P", str(Path(__file__).with_name("program.py"))]
TRAINERS_LOSS = "train_loss"
_LEAST_SECONDS = 300
_SLOWEST_BYTES_PER_SECOND = 1e6


def program_variables() -> dict[str, str]:
    return _PATIENCE | dict(os.environ)


def log_to_mlflow(run: Run, find_uri: Callable[[Job], str | None] | None = None) -> None:
    """Log a run that has ended. Only `find_uri` can look an address up in Prefect's blocks."""
    with tolerated("The run could not be logged to MLflow"):
        if run.record.job.get("mlflow") and run.record.status != "skipped":
            export_run(run, str((find_uri or _uri_without_prefect)(run.job)))
            run.save()


def _uri_without_prefect(job: Job) -> str:
    assert job.mlflow is not None
    if not REFERENCE.fullmatch(uri := job.mlflow.uri):
        return uri
    if not (found := os.environ.get(uri.removeprefix("env:"))):
        raise BadInput(f"mlflow.uri: {uri} cannot be looked up here")
    return found


def export_run(run: Run, uri: str) -> None:
    """Log the run to MLflow from a child process, which a deadline can end."""
    assert run.job.mlflow is not None
    request = {"uri": uri, "store": run.store.location, "run_id": run.id}
    model_bytes = sum(run.store.sizes(run.key(keys.MODEL)).values())
    try:
        ended = subprocess.run(
            PROGRAM,
            input=json.dumps(request).encode(),
            capture_output=True,
            env=program_variables(),
            timeout=_LEAST_SECONDS + model_bytes / _SLOWEST_BYTES_PER_SECOND,
        )
    except subprocess.TimeoutExpired as late:
        printed = late.stdout or b""
    else:
        printed = ended.stdout
    said = {"problem": "it did not finish"}
    for line in printed.decode(errors="replace").splitlines():
        if line.startswith("{"):
            said |= json.loads(line)
    run.record.mlflow_run_id = said.get("mlflow_run_id", run.record.mlflow_run_id)
    if not said["problem"]:
        note(f"Logged to MLflow as the run {run.record.mlflow_run_id}")
        return
    password = urlsplit(uri).password or ""
    hidden = [uri] if uri != run.job.mlflow.uri else []
    problem = redactor([*hidden, password, unquote(password)])(said["problem"])
    note(f"The run could not be logged to MLflow, and is unharmed: {problem[:500]}")
