"""Describes what a job would create and cost."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from gpuflow.core.job.schema import Job
from gpuflow.core.progress import Note, listening, note
from gpuflow.core.run.budget import longest_seconds, seconds_left
from gpuflow.infra.targets.base import TargetPlan
from gpuflow.infra.targets.completion import ZonesUnknown, with_machines, with_zones
from gpuflow.infra.targets.preflight import check_targets
from gpuflow.infra.targets.registry import backend_of


@dataclass(frozen=True)
class Plan:
    targets: list[TargetPlan]
    max_cost: float | None
    max_duration: float | None


def plan_for(job: Job, fit: Callable[[Job], Job] = lambda job: job) -> Plan:
    """Plan a job. `fit` is given the job with its machines, and may take targets out."""
    chosen: list[str] = []
    with listening(lambda update: chosen.append(update.text) if isinstance(update, Note) else None):
        job = fit(with_machines(job))
        check_targets(job)
        try:
            job = with_zones(job)
        except ZonesUnknown as error:
            note(f"The zones are looked up when it runs, as they cannot be now: {error}")
    targets, longest = list[TargetPlan](), longest_seconds(job)
    for config in job.targets().values():
        backend = backend_of(config.kind)
        planned = backend.plan(job, config, seconds_left(job, backend.hourly_cost(config))[0])
        notes = [*(() if targets else chosen), *planned.notes, backend.store_terms(job, config)]
        targets.append(replace(planned, notes=notes))
    dearest = max(math.inf if each.hourly_cost is None else each.hourly_cost for each in targets)
    most = min(job.limits.max_cost or math.inf, dearest and dearest * longest / 3600)
    return Plan(targets, _finite(round(most, 2)), _finite(longest))


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
