"""Logs one run to MLflow. Takes its request on standard input, and answers in JSON lines."""

from __future__ import annotations

import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gpuflow.core.home import scratch_folder
from gpuflow.core.job.schema import job_from
from gpuflow.core.run.record import RunRecord, load_record
from gpuflow.core.run.scores import dotted
from gpuflow.core.store import Store, keys, open_store
from gpuflow.training.formats.storage import download_all

_PARAMETER_SECTIONS = ("target", "data", "model", "train", "evaluate", "gate")
_LONGEST_KEY, _LONGEST_VALUE = 250, 500


def main(uri: str, store: str, run_id: str) -> None:
    import mlflow
    from mlflow.entities import Metric, Param, RunTag

    opened = open_store(store)
    record = load_record(opened, run_id)
    # Artifacts that go through the tracking server look for it here, not in the client.
    mlflow.set_tracking_uri(uri)
    client, now = mlflow.MlflowClient(uri), int(time.time() * 1000)
    own_id = record.mlflow_run_id or _begin(client, record, uri)
    _say(mlflow_run_id=own_id)
    sections = {name: record.job[name] for name in _PARAMETER_SECTIONS}
    figures = ("samples_per_second", "training_share", "cost")
    scores = {name: getattr(record, name) for name in figures} | record.metrics
    tags = {name: getattr(record, name) for name in ("run_id", "status", "version", "data_version")}
    client.log_batch(
        own_id,
        metrics=[
            *(Metric("train_loss", loss, now, step) for step, loss in record.history.losses),
            *(Metric(_key(k), v, now, 0) for k, v in scores.items() if v is not None),
        ],
        params=[Param(_key(name), text[:_LONGEST_VALUE]) for name, text in _parameters(sections)],
        tags=[RunTag(f"gpuflow.{k}", str(v)) for k, v in tags.items() if v is not None],
    )
    _log_files(client, own_id, opened, run_id)
    end = int(record.finished_at.timestamp() * 1000) if record.finished_at else now
    client.set_terminated(own_id, "FAILED" if record.status == "failed" else "FINISHED", end)


def _begin(client: Any, record: RunRecord, uri: str) -> str:
    settings = job_from(record.job).mlflow
    assert settings is not None
    # Databricks names an experiment by its path in the workspace.
    name = settings.experiment or ("/Shared/" if uri.startswith("databricks") else "") + record.name
    found = client.get_experiment_by_name(name)
    experiment = found.experiment_id if found else client.create_experiment(name)
    start = int(record.started_at.timestamp() * 1000)
    return str(client.create_run(experiment, start, run_name=record.run_id).info.run_id)


def _log_files(client: Any, own_id: str, store: Store, run_id: str) -> None:
    with scratch_folder() as folder:
        download_all(store, keys.of_run(run_id, keys.MODEL), folder / keys.MODEL)
        with suppress(FileNotFoundError):
            store.download(keys.of_run(run_id, keys.REPORT), folder / keys.REPORT)
        client.log_artifacts(own_id, str(folder))


def _parameters(sections: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in dotted(sections):
        if value not in (None, []):
            yield name, value if isinstance(value, str) else json.dumps(value)


def _key(name: str) -> str:
    """In the characters that MLflow allows, and never a path that it would refuse."""
    return re.sub(r"[^\w ./-]|^[./]|[./]$|(?<=[./])[./]", "_", name[:_LONGEST_KEY])


def _say(**fields: str) -> None:
    print("\n" + json.dumps(fields), flush=True)


if __name__ == "__main__":
    try:
        main(**json.load(sys.stdin))
    except Exception as error:
        _say(problem=f"{type(error).__name__}: {error}")
    else:
        _say(problem="")
