"""Expands a sweep's grid, the values to try for some of a job's fields, into jobs."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from gpuflow.core.errors import BadInput
from gpuflow.core.job.document import parse_assignments
from gpuflow.core.job.problems import suggestion
from gpuflow.core.job.schema import Job, overridden, runs_own_program

MOST_TRIALS = 1000
# All trials share these.
_FIXED = ("name", "store", "gate", "limits.max_cost")


def parse_grid(assignments: Sequence[str]) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for assignment in assignments:
        ((name, values),) = parse_assignments([assignment], "--grid").items()
        if name in grid:
            raise BadInput(f"--grid {name}: it is given twice. Put all its values in one list.")
        if not isinstance(values, list) or not values:
            raise BadInput(f"--grid {name}: give a list of values, as in '{name}=[1, 2]'")
        grid[name] = values
    return grid


def combinations(job: Job, grid: Mapping[str, list[Any]]) -> list[tuple[dict[str, Any], Job]]:
    """Return each combination of the grid with its job. The last field changes fastest."""
    if (trials := math.prod(map(len, grid.values()))) > MOST_TRIALS:
        raise BadInput(f"--grid: that makes {trials:,} trials, and the limit is {MOST_TRIALS:,}")
    found = []
    for values in itertools.product(*grid.values()):
        trial = overridden(job, settings := dict(zip(grid, values, strict=True)))
        for name in _FIXED:
            if _field(trial, name) != _field(job, name):
                raise BadInput(f"--grid: all trials share {name}. Use --set to change it.")
        found.append((settings, trial))
    return found


def check_metric(job: Job, metric: str) -> None:
    """Refuse a metric that the built-in trainer does not report. A script's are not known yet."""
    known = job.train.kind.metrics
    if not runs_own_program(job) and metric not in known:
        raise BadInput(
            f"--metric: the built-in trainer reports {', '.join(known)}, and no "
            f"{metric}.{suggestion(metric, known)}"
        )


def spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _field(job: Job, name: str) -> Any:
    value: Any = job
    for part in name.split("."):
        value = getattr(value, part)
    return value
