"""What a job needs in its nodes' Python."""

from __future__ import annotations

import io
import tomllib
import zipfile
from typing import Any

from gpuflow.core.job.schema import Job, runs_own_program
from gpuflow.training.formats.shards import Dataset
from gpuflow.training.formats.spec import REQUIREMENTS_POINTER


def needed_modules(job: Job, dataset: Dataset | None) -> list[str]:
    """What must be importable on a node. Each is also the name of its package."""
    if runs_own_program(job):
        return ["torch"] if job.train.script else []
    images = dataset is not None and dataset.kind == "images"
    # What lies on the nodes is not known before their Python has looked at it.
    vision = images or job.data.on_nodes or job.model.is_torchvision
    vision = vision or "trivial" in job.train.augment
    return ["torch", "numpy", *(["torchvision"] if vision else [])]


def read_requirements(archive: bytes) -> tuple[str, dict[str, Any]]:
    """The file to install from and, if that is a pyproject.toml, its project table."""
    with zipfile.ZipFile(io.BytesIO(archive)) as members:
        name = members.read(REQUIREMENTS_POINTER).decode()
        text = members.read(name).decode("utf-8-sig") if name.endswith(".toml") else ""
    return name, tomllib.loads(text).get("project", {})
