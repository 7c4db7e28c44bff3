"""Guards a run against a work pool's defaults: a time limit, or an image with no gpuflow."""

from __future__ import annotations

import math
from typing import Any

from prefect.client.schemas.objects import WorkPool

from gpuflow.core.errors import BadInput
from gpuflow.core.job.schema import Job
from gpuflow.core.progress import note
from gpuflow.core.run.budget import longest_seconds
from gpuflow.core.units import duration

# The job variables after which a pool ends a flow or calls it crashed, with their units.
_TIME_LIMITS = {
    "timeout": 1,
    "maximum_run_time_hours": 3600,
    "job_watch_timeout_seconds": 1,
    "container_wait_timeout": 1,
}
# Prefect Cloud's credentials for a push or managed pool's run last a day.
_HOSTED_SECONDS = 86400
# For what limits.max_duration does not count: prepare, teardown and reporting.
_MARGIN_SECONDS = 1800
_REAPER_SECONDS = 3600


def variables_of(pool: WorkPool) -> dict[str, Any]:
    return dict(pool.base_job_template.get("variables", {}).get("properties", {}))


def require_gpuflow_in_image(pool: WorkPool, given: dict[str, Any]) -> None:
    known = variables_of(pool)
    values = {name: each.get("default") for name, each in known.items()} | given
    installs = values.get("pip_packages") or "EXTRA_PIP_PACKAGES" in (values.get("env") or {})
    is_prefects = "prefecthq/prefect" in (values.get("image") or "prefecthq/prefect")
    if "image" in known and is_prefects and not installs:
        raise BadInput(
            f"The {pool.type} pool {pool.name} would use Prefect's own image, which has no "
            "gpuflow. Give --image one that has, or name gpuflow's wheel in the job variable "
            f"{'pip_packages' if 'pip_packages' in known else 'env.EXTRA_PIP_PACKAGES'}."
        )


def with_time_for(job: Job, pool: WorkPool, given: dict[str, Any]) -> dict[str, Any]:
    """Return the job variables, with the pool's time limits raised to what the job may take."""
    seconds = longest_seconds(job) + _MARGIN_SECONDS
    raised = _raised(pool, given, seconds)
    set_limits = (given[name] * unit for name, unit in _TIME_LIMITS.items() if _is_set(given, name))
    most = min(_longest_allowed(pool), *set_limits, math.inf)
    if seconds > most or math.inf in raised.values():
        limit = f"after {duration(most)}" if most < math.inf else "at its time limit"
        raise BadInput(
            f"{job.name}: the {pool.type} pool {pool.name} would stop the flow {limit}, in "
            f"mid-training. Set limits.max_duration at least {duration(_MARGIN_SECONDS)} below "
            "that, or allow the pool's runs more time."
        )
    for name, value in raised.items():
        note(f"{job.name}: the job variable {name} is set to {value}, for limits.max_duration")
    return given | raised


def with_time_to_reap(pool: WorkPool, given: dict[str, Any]) -> dict[str, Any]:
    return given | _raised(pool, given, min(_REAPER_SECONDS, _longest_allowed(pool)))


def _is_set(given: dict[str, Any], name: str) -> bool:
    return isinstance(given.get(name), int | float)


def _raised(pool: WorkPool, given: dict[str, Any], seconds: float) -> dict[str, float]:
    known = variables_of(pool)
    return {
        name: math.ceil(seconds / unit) if seconds < math.inf else math.inf
        for name, unit in _TIME_LIMITS.items()
        if name not in given and (known.get(name, {}).get("default") or math.inf) * unit < seconds
    }


def _longest_allowed(pool: WorkPool) -> float:
    known, limits = variables_of(pool), [math.inf]
    for name in _TIME_LIMITS.keys() & known.keys():
        for schema in (known[name], *known[name].get("anyOf", ())):
            limits.append(schema.get("maximum", math.inf) * _TIME_LIMITS[name])
    is_hosted = pool.is_push_pool or pool.is_managed_pool
    return min(*limits, _HOSTED_SECONDS if is_hosted else math.inf)
