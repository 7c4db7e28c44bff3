"""Selects the part of a job that goes into its model's folder, which may be handed to anyone."""

from __future__ import annotations

from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from gpuflow.core.job.fields import is_url
from gpuflow.core.job.schema import OF_OWN_PROGRAMS, Job, runs_own_program
from gpuflow.training.formats.spec import HF


def shareable(job: Job) -> dict[str, Any]:
    """Return the settings that have shaped the model, with no path, address or variable."""
    fields: dict[str, Any] = {"name": True, "environment": {"requirements", "image"}}
    if runs_own_program(job):
        fields["train"] = {*OF_OWN_PROGRAMS, "warm_start"}
        fields["inputs"] = True
        fields |= {"data": {"source", "on_nodes", "each_node"}, "evaluate": True}
    else:
        fields["train"] = set(type(job.train).model_fields) - OF_OWN_PROGRAMS - {"workdir"}
        fields |= {"data": True, "model": True}
    settings = job.model_dump(mode="json", include=fields)
    if job.model.folder and "model" in settings:
        settings["model"]["name"] = f"{HF}./{Path(job.model.folder).name}"
    return dict(_without_places(settings, job.train.workdir))


def _without_places(value: Any, workdir: str | None) -> Any:
    """Shorten a path in the working folder to its part in there, and any other to its last name."""
    if isinstance(value, dict):
        return {key: _without_places(each, workdir) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_places(each, workdir) for each in value]
    if not isinstance(value, str):
        return value
    text = value.replace(f"{workdir}/", "") if workdir and workdir != "/" else value
    if is_url(text):
        return PurePosixPath(urlsplit(text).path).name
    if text == value and text.startswith("/"):
        return PurePosixPath(text).name or text
    home = str(Path.home())
    return text if home == "/" else text.replace(f"{home}/", "~/")
