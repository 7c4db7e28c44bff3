"""Defines what the runner tells the built-in trainer."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

SPEC = "spec.json"
DATASET = "data.json"
RESTORE = "restore"
# In a node's folder, the champion's model; in an attempt's, its answers on the held-out samples.
CHAMPION = "champion"
CHAMPION_SCORES = "champion.json"
# In the first node's attempt folder, this file asks the trainer to save now.
SAVE_REQUEST = "save-now"
# In an archive of requirements, the member that names the file to install from.
REQUIREMENTS_POINTER = ".gpuflow-requirements"
# Before the name of one of that library's models.
TIMM, HF = "timm:", "hf:"


@dataclass(frozen=True)
class Settings:
    """The job's `train` section, with every default filled in."""

    task: str
    strategy: str
    sync_every: int
    outer: dict[str, float]
    epochs: int
    max_steps: int | None
    batch_size: int
    accumulate: int
    lr: float
    optimizer: dict[str, Any]
    lr_schedule: dict[str, Any]
    clip_norm: float | None
    precision: str
    compile: bool
    cuda_graphs: bool
    gpu_decode: bool
    augment: list[str]
    workers: int | None
    seed: int
    checkpoint_steps: int | None
    checkpoint_seconds: float
    early_stop: dict[str, Any] | None = None
    class_weights: str | dict[str, float] | None = None
    packing: bool = True
    activation_checkpointing: bool | None = None
    # Whether to save more often than `checkpoint_seconds`, as long as that costs little.
    saves_often: bool = False


@dataclass(frozen=True)
class TrainerSpec:
    settings: Settings
    architecture: dict[str, Any]
    preprocessing: dict[str, Any]
    bounds: dict[str, list[int]]
    device: str
    backend: str
    shard_dir: str
    code_dir: str
    output_dir: str
    pretrained: str | None
    # How many ranks wrote the checkpoint in the attempt's restore folder; 0 for a fresh start.
    restored_ranks: int
    # The champion's model folder, if training is to start from it, or it is to be scored.
    champion_dir: str | None = None
    starts_from_champion: bool = False
    scores_champion: bool = False
    # For a champion that is scored after training: each class's training samples.
    class_counts: list[int] = field(default_factory=list)
    # False for data that is to stay on its nodes.
    shows_samples: bool = True
    # For an hf: model, `pretrained` is its folder on the node. This is that of the champion's base.
    champions_base: str | None = None
    # The name or path by which users know the base, for an adapter to refer to.
    base_name: str = ""

    def dump(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def load(cls, attempt: Path) -> TrainerSpec:
        document = json.loads((attempt / SPEC).read_text())
        return cls(**{**document, "settings": Settings(**document["settings"])})


def is_users_model(name: str) -> bool:
    return ":" in name and not name.startswith((TIMM, HF))


def input_shape(preprocessing: dict[str, Any]) -> list[int]:
    if preprocessing["kind"] == "table":
        return [sum(map(column_width, preprocessing["columns"]))]
    return list(preprocessing["shape"])


def column_width(column: dict[str, Any]) -> int:
    """Return a column's number of model inputs: one per category, or a number and maybe a flag."""
    return len(column["categories"]) if "categories" in column else 1 + column["flag_missing"]
