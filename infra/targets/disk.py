"""Sizes the disks of rented machines from what their nodes will hold."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gpuflow.core.errors import BadInput
from gpuflow.core.job.schema import Job, overridden, runs_own_program
from gpuflow.core.progress import note
from gpuflow.core.units import size
from gpuflow.training.formats.inputs import PinnedInput
from gpuflow.training.formats.shards import Dataset

# What the system and an environment take at least, and what is left for those and checkpoints.
_SYSTEM_GB, _SPARE_GB = 15, 60
# Sizes go up in such steps, so that growing data still fits a warm cluster.
_STEP_GB, _LARGEST_GB = 100, 16_000
# How many times as large a compressed archive is taken to unpack.
_EXPANSION = 3
# For each parameter of an hf: model: its download, and with all weights tuned two checkpoints.
_WEIGHT_BYTES, _CHECKPOINT_BYTES = 4, 24


@dataclass(frozen=True)
class DiskNeed:
    """The bytes on one node: those that are certain, and all that is likely."""

    least: int
    likely: int


def need_of_inputs(inputs: Iterable[PinnedInput], nodes: int) -> DiskNeed:
    least = likely = 0
    for each in inputs:
        parts = nodes if each.is_shared else 1
        # An archive lies beside its files until all are unpacked.
        fetched = each.size if each.shares_members else each.size // parts
        one_archive = each.packed_size // (parts if each.files == 1 else each.files)
        least += fetched + one_archive
        likely += fetched + one_archive + (_EXPANSION - 1) * each.compressed_size // parts
    return DiskNeed(least, likely)


def with_disks_for(
    job: Job, inputs: list[PinnedInput], dataset: Dataset | None = None, parameters: int = 0
) -> Job:
    """Raise each disk that the job leaves at its default. Refuse one that it makes too small."""
    targets: list[dict[str, Any]] = []
    for path, config in job.targets().items():
        targets.append(settings := config.model_dump())
        if "disk_gb" not in settings or settings.get("instance_store"):
            continue
        need = _need(job, inputs, dataset, parameters, config.fewest_nodes)
        wanted = _STEP_GB * math.ceil((need.likely / 1e9 + _SPARE_GB) / _STEP_GB)
        is_default = settings["disk_gb"] == type(config).model_fields["disk_gb"].default
        if is_default and settings["disk_gb"] < wanted <= _LARGEST_GB:
            note(f"{path}: disk_gb is {wanted:,}, as each node may need {size(need.likely)}")
            settings["disk_gb"] = wanted
        given = min(filter(None, (each["disk_gb"] for each in (settings, *settings["groups"]))))
        if need.least > 1e9 and need.least / 1e9 + _SYSTEM_GB > given:
            raise BadInput(
                f"{path}.disk_gb: each node needs {size(need.least)} for its data, and with the "
                f"system {given:,} GB do not hold that. Set it to {wanted:,}, or share the data "
                "out with each_node: share."
            )
    if targets == [each.model_dump() for each in job.targets().values()]:
        return job
    return overridden(job, {"target": targets[0], "fallbacks": targets[1:]})


def _need(
    job: Job, inputs: list[PinnedInput], dataset: Dataset | None, parameters: int, nodes: int
) -> DiskNeed:
    own = need_of_inputs(inputs, nodes)
    shards = sum(shard.size for shard in dataset.all_shards) if dataset else 0
    shards //= 1 if runs_own_program(job) and job.data.each_node == "all" else nodes
    saves = 0 if job.train.lora else _CHECKPOINT_BYTES * parameters
    saves //= nodes if job.train.strategy == "fsdp" else 1
    return DiskNeed(own.least + shards, own.likely + shards + _WEIGHT_BYTES * parameters + saves)
