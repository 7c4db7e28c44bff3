"""Finds the settings in which runs differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpuflow.core.errors import BadInput
from gpuflow.core.job.schema import job_from
from gpuflow.core.run.record import RunRecord
from gpuflow.core.run.scores import dotted


def differing_settings(records: Sequence[RunRecord]) -> list[dict[str, Any]]:
    """Return, for each run, the settings in which the runs differ, by dotted name."""
    settings = [_settings(record) for record in records]
    names = dict.fromkeys(name for each in settings for name in each)
    differing = [n for n in names if any(each.get(n) != settings[0].get(n) for each in settings)]
    return [{name: own.get(name) for name in differing} for own in settings]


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
