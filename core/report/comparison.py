"""Several runs side by side: for `compare`, and as a sweep's report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpuflow.core.errors import BadInput
from gpuflow.core.job.grid import spelled
from gpuflow.core.job.schema import job_from
from gpuflow.core.report import charts
from gpuflow.core.report.page import filled
from gpuflow.core.run.history import importance
from gpuflow.core.run.record import RunRecord
from gpuflow.core.run.scores import dotted
from gpuflow.training.formats.curves import MOST_CURVES


@dataclass(frozen=True)
class Compared:
    run_id: str
    status: str
    # Only those in which the runs differ, by their dotted names.
    settings: dict[str, Any]
    metrics: dict[str, float]
    seconds: float | None
    cost: float | None


def side_by_side(records: Sequence[RunRecord]) -> list[Compared]:
    settings = [_settings(record) for record in records]
    names = dict.fromkeys(name for each in settings for name in each)
    differing = [n for n in names if any(each.get(n) != settings[0].get(n) for each in settings)]
    return [
        Compared(
            record.run_id,
            record.status,
            {name: own.get(name) for name in differing},
            record.metrics,
            _seconds(record),
            record.cost_so_far(),
        )
        for record, own in zip(records, settings, strict=True)
    ]


def sweep_page(
    title: str, headline: str, records: Sequence[RunRecord], metric: str, best: str | None
) -> str:
    curves = [record.history.all_curves() for record in records]
    names = sorted({name for each in curves for name in each}, key=importance)[:MOST_CURVES]
    trials = side_by_side(records)
    return filled(
        "sweep.html",
        title=title,
        headline=headline,
        status=next((each.status for each in records if each.run_id == best), "failed"),
        trials=[(charts.colour(at), each, records[at].error) for at, each in enumerate(trials)],
        settings=list(trials[0].settings),
        metrics=list(dict.fromkeys([metric, *(name for each in trials for name in each.metrics)])),
        best=best,
        spelled=spelled,
        plots=[charts.plot(name, [each.get(name, []) for each in curves]) for name in names],
    )


def _seconds(record: RunRecord) -> float | None:
    end = record.finished_at
    return round((end - record.started_at).total_seconds(), 1) if end else None


def _settings(record: RunRecord) -> dict[str, Any]:
    # A release may add fields, whose defaults then make no difference.
    found = dict(dotted(_with_defaults(record.job)))
    if record.sweep:
        # Each trial has had its share of the sweep's.
        found.pop("limits.max_cost", None)
    return found | record.model_dump(include={"data_version", "code_version"})


def _with_defaults(job: dict[str, Any]) -> dict[str, Any]:
    try:
        return job_from(job).model_dump(mode="json")
    except BadInput:
        return job
