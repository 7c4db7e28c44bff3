"""Logs one run to MLflow. Takes its request on standard input, and answers in JSON lines.

A live request is followed by lines with new points of the curves.
"""

from __future__ import annotations

import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuflow.core.home import scratch_folder
from gpuflow.core.job.schema import job_from
from gpuflow.core.run.record import RunRecord, load_record
from gpuflow.core.run.scores import dotted
from gpuflow.core.store import Store, keys, open_store
from gpuflow.infra.tracking.export import TRAINERS_LOSS
from gpuflow.training.formats.model import DESCRIPTION, ModelDescription
from gpuflow.training.formats.storage import download_all
from gpuflow.training.tasks.registry import TASKS

_PARAMETER_SECTIONS = ("target", "data", "model", "train", "evaluate", "gate")
_LONGEST_KEY, _LONGEST_VALUE = 250, 500
_ENDINGS = {"failed": "FAILED", "cancelled": "KILLED"}
_LIVE_SECONDS = 1.0


def main(uri: str, store: str, run_id: str, is_live: bool = False) -> None:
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
    parameters = [Param(_key(name), text[:_LONGEST_VALUE]) for name, text in _parameters(sections)]
    client.log_batch(own_id, params=parameters)
    if is_live:
        return _follow(client, own_id)
    history, metrics, last_steps = record.history, [], {}
    for name, curve in (
        {TRAINERS_LOSS: history.losses} | history.logged | history.gpu_curves
    ).items():
        sent = {each.step for each in client.get_metric_history(own_id, _key(name))}
        metrics += [Metric(_key(name), v, now - 1, step) for step, v in curve if step not in sent]
        last_steps[name] = max([0, *sent, *(step for step, _ in curve)])
    figures = ("samples_per_second", "tokens_per_second", "training_share", "cost")
    scores = {name: getattr(record, name) for name in figures} | record.metrics
    tags = {name: getattr(record, name) for name in ("run_id", "status", "version", "data_version")}
    # MLflow shows a metric's last value, so a score comes after the curve of its name.
    metrics += [
        Metric(_key(k), v, now, last_steps.get(k, 0)) for k, v in scores.items() if v is not None
    ]
    client.log_batch(
        own_id,
        metrics=metrics,
        tags=[RunTag(f"gpuflow.{k}", str(v)) for k, v in tags.items() if v is not None],
    )
    end = int(record.finished_at.timestamp() * 1000) if record.finished_at else now
    client.set_terminated(own_id, _ENDINGS.get(record.status, "FINISHED"), end)
    _log_files(client, own_id, opened, run_id)


def _follow(client: Any, own_id: str) -> None:
    from mlflow.entities import Metric

    client.update_run(own_id, "RUNNING")
    waiting, sent_at = [], 0.0
    for curves in map(json.loads, sys.stdin):
        now = int(time.time() * 1000)
        waiting += [Metric(_key(name), v, now, step) for name in curves for step, v in curves[name]]
        if time.monotonic() - sent_at > _LIVE_SECONDS:
            # After an outage, the export fills the gap.
            with suppress(Exception):
                client.log_batch(own_id, waiting)
            waiting, sent_at = [], time.monotonic()


def _begin(client: Any, record: RunRecord, uri: str) -> str:
    settings = job_from(record.job).mlflow
    assert settings is not None
    # Databricks names an experiment by its path in the workspace.
    name = settings.experiment or ("/Shared/" if uri.startswith("databricks") else "") + record.name
    found = client.get_experiment_by_name(name)
    experiment = found.experiment_id if found else client.create_experiment(name)
    # An earlier process may have been ended before it could say that it had made one.
    for earlier in client.search_runs([experiment], f"tags.`gpuflow.run_id` = '{record.run_id}'"):
        return str(earlier.info.run_id)
    start, tags = int(record.started_at.timestamp() * 1000), {"gpuflow.run_id": record.run_id}
    return str(client.create_run(experiment, start, tags, record.run_id).info.run_id)


def _log_files(client: Any, own_id: str, store: Store, run_id: str) -> None:
    with scratch_folder() as folder:
        download_all(store, keys.of_run(run_id, keys.MODEL), folder / keys.MODEL)
        with suppress(FileNotFoundError):
            store.download(keys.of_run(run_id, keys.REPORT), folder / keys.REPORT)
        try:
            _add_flavour(folder / keys.MODEL)
        finally:
            client.log_artifacts(own_id, str(folder))


def _add_flavour(model: Path) -> None:
    """Add MLflow's flavour, if the model is the built-in trainer's."""
    about = ModelDescription.load(model) if (model / DESCRIPTION).exists() else None
    if about and about.preprocessing:
        from gpuflow.infra.tracking.flavour import add_flavour

        add_flavour(model, TASKS[about.task], about.preprocessing, about.architecture or {})


def _parameters(sections: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in dotted(sections):
        if value not in (None, []):
            yield name, value if isinstance(value, str) else json.dumps(value)


def _key(name: str) -> str:
    """Turn a name into a key that MLflow accepts."""
    return re.sub(r"[^\w ./-]|^[./]|[./]$|(?<=[./])[./]", "_", name[:_LONGEST_KEY])


def _say(**fields: str) -> None:
    print("\n" + json.dumps(fields), flush=True)


if __name__ == "__main__":
    try:
        main(**json.loads(sys.stdin.readline()))
    except Exception as error:
        _say(problem=f"{type(error).__name__}: {error}")
    else:
        _say(problem="")
