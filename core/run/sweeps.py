"""Defines a sweep's record, from which another process can rank its trials and finish it."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from gpuflow.core.job.metrics import Better
from gpuflow.core.run.process import ProcessId
from gpuflow.core.run.record import RunRecord, find_record
from gpuflow.core.store import Store, keys
from gpuflow.training.formats.files import dump_versioned

FORMAT = 1
# A script may report a score for its validation data under such a name.
_VALIDATION_PREFIXES = ("val_", "val/", "val.", "valid_", "validation_", "validation/")


class TrialEntry(BaseModel):
    settings: dict[str, Any]
    # Set before the trial starts.
    run_id: str | None = None


class SweepRecord(BaseModel):
    sweep_id: str
    metric: str
    better: Better
    trials: list[TrialEntry]
    owner: ProcessId


def save_sweep(store: Store, sweep: SweepRecord) -> None:
    store.write(
        keys.sweep_record(sweep.sweep_id), dump_versioned(sweep.model_dump(mode="json"), FORMAT)
    )


def find_sweep(store: Store, sweep_id: str) -> SweepRecord | None:
    return store.load(keys.sweep_record(sweep_id), SweepRecord, FORMAT, "The sweep's record")


def sweep_to_finish(store: Store, name: str) -> SweepRecord | None:
    """Return the sweep with this id, or that of a trial which has nothing left to train."""
    record = find_record(store, name)
    if record and record.sweep and record.status == "completed":
        return find_sweep(store, record.sweep)
    return None if record or "/" in name else find_sweep(store, name)


def ranking_scores(records: list[RunRecord], metric: str) -> tuple[dict[str, float], bool]:
    """Return the score by which each run is ranked, and whether those are from validation data.

    The best of many held-out scores is partly luck, so validation decides wherever all have it.
    """
    scored = [each for each in records if metric in each.metrics or metric in each.validation]
    validated = {each.run_id: _validation_score(each, metric) for each in scored}
    if scored and None not in validated.values():
        return {run_id: score or 0 for run_id, score in validated.items()}, True
    return {each.run_id: each.metrics[metric] for each in scored if metric in each.metrics}, False


def _validation_score(record: RunRecord, metric: str) -> float | None:
    bare = metric.removeprefix("test_").removeprefix("test/").removeprefix("test.")
    own = (record.metrics.get(prefix + bare) for prefix in _VALIDATION_PREFIXES)
    return record.validation.get(metric, next((each for each in own if each is not None), None))
