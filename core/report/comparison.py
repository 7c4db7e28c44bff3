"""Puts several runs side by side, for `gpuflow compare` and a sweep's report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpuflow.core.job.grid import spelled
from gpuflow.core.report import charts
from gpuflow.core.report.page import filled
from gpuflow.core.run.history import importance
from gpuflow.core.run.record import RunRecord
from gpuflow.core.run.settings import differing_settings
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
    return [
        Compared(
            record.run_id,
            record.status,
            own,
            record.metrics,
            _seconds(record),
            record.cost_so_far(),
        )
        for record, own in zip(records, differing_settings(records), strict=True)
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
