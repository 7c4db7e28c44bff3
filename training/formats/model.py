"""Defines the model folder, which holds all that is needed to use a model."""

from __future__ import annotations

import hashlib
import io
import json
import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from . import upgrades
from .files import FormatError, load_versioned

FORMAT = 1
DESCRIPTION = "gpuflow.json"
WEIGHTS = "model.safetensors"
CODE = "code"
# Where an adapter's base model lies, if that has come from a folder and not from the Hub.
BASE = "base"
# Written beside the model by the built-in trainer, and by a script that scores itself.
REPORT = "report.json"
METRICS = "metrics.json"
# What Hugging Face's Trainer writes in its place.
TRAINERS_SCORES = "eval_results.json"
# From the built-in trainer, for the run's report. They are users' data, so the model loses them.
EXAMPLES = "examples.json"
# The labels and answers of held-out samples, for the gate. They too are moved out of the model.
ANSWERS = "answers.json"
# What evaluate.script has made of the champion on this run's data. It is moved out likewise.
CHAMPION_METRICS = "gpuflow-champion.json"
# Where a program's last checkpoint goes, if it has saved its weights nowhere else.
LAST_CHECKPOINT = "checkpoint"

_WEIGHTS = re.compile(
    r"(?<!training_args)\.(pt|pth|ckpt|safetensors|bin|distcp|onnx|gguf|h5|keras|pb|tflite|msgpack"
    r"|pkl|pickle|joblib|pdparams|nemo)(\.tar|\.gz)?$|\.data-\d+-of-\d+$"
)
_NO_MODEL = re.compile(
    r"\.(log|out|err|csv|tsv|jsonl|ya?ml|toml|md|html|png|jpe?g|svg|pdf|py|pyc|wandb|lock)$"
    r"|\.tfevents\.|(^|/)(wandb|logs?)/|(^|/)training_args\.bin$"
    r"|(^|[/_.-])(gpuflow|logs?|metrics|results?|scores|history|state|config|args|hparams|readme)"
    r"\.(json|txt)$"
)


def has_weights(sizes: Mapping[str, int]) -> bool:
    """Return whether the files' names show that they hold weights."""
    return any(size and is_weights(name) for name, size in sizes.items())


def is_weights(name: str) -> bool:
    return _WEIGHTS.search(name.lower()) is not None


def may_be_model(sizes: Mapping[str, int]) -> bool:
    """Return False only if all files are logs, scores, settings or plots. Weights take any form."""
    others = (size and not _NO_MODEL.search(name.lower()) for name, size in sizes.items())
    return has_weights(sizes) or any(others)


def join_outputs(
    listings: dict[str, dict[str, str]], note: Callable[[str], None]
) -> dict[str, tuple[str, str]]:
    """Merge the nodes' output listings. Return the model's files, each with its node and path."""
    files: dict[str, tuple[str, str]] = {}
    for node, listing in listings.items():
        for name, sha256 in listing.items():
            first = files.setdefault(name, (node, name))[0]
            if listings[first][name] != sha256:
                note(f"{node} wrote another {name} than {first}: see {node}/{name}")
                files[f"{node}/{name}"] = node, name
    return files


def written_since(archive: bytes, listing: dict[str, str]) -> dict[str, str]:
    """Return the files in the working folder that differ from the archive that was sent."""
    with zipfile.ZipFile(io.BytesIO(archive)) as code:
        sent = {name: hashlib.sha256(code.read(name)).hexdigest() for name in code.namelist()}
    changed = {name: sha256 for name, sha256 in listing.items() if sent.get(name) != sha256}
    return {name: sha256 for name, sha256 in changed.items() if "__pycache__" not in name}


@dataclass(frozen=True)
class ModelDescription:
    run_id: str
    job: dict[str, Any]
    data_version: str | None
    # These three are known for the built-in trainer only.
    architecture: dict[str, Any] | None = None
    classes: list[str] = field(default_factory=list)
    preprocessing: dict[str, Any] | None = None
    # The node adds these: its Python's packages with their versions, and the files of weights in
    # which it has found NaN or infinity.
    packages: dict[str, str] = field(default_factory=dict)
    not_finite: list[str] = field(default_factory=list)

    @property
    def task(self) -> str:
        return upgrades.task_of(self.job)

    def dump(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()

    @classmethod
    def load(cls, folder: Path) -> ModelDescription:
        path = folder / DESCRIPTION
        if not path.is_file():
            raise FormatError(f"{folder} is not a model folder: it has no {DESCRIPTION}")
        return cls(**load_versioned(path.read_bytes(), FORMAT, str(path)))
