"""The model folder, which holds all that is needed to use a model."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .files import FormatError, load_versioned

FORMAT = 1
DESCRIPTION = "gpuflow.json"
WEIGHTS = "model.safetensors"
CODE = "code"
# Written beside the model by the built-in trainer, and by a script that scores itself.
REPORT = "report.json"
METRICS = "metrics.json"
# What Hugging Face's Trainer writes in its place.
TRAINERS_SCORES = "eval_results.json"


def join_outputs(
    listings: dict[str, dict[str, str]], note: Callable[[str], None]
) -> dict[str, tuple[str, str]]:
    """From each node's files and checksums: the model's files, each with its node and path."""
    files: dict[str, tuple[str, str]] = {}
    for node, listing in listings.items():
        for name, sha256 in listing.items():
            first = files.setdefault(name, (node, name))[0]
            if listings[first][name] != sha256:
                note(f"{node} wrote another {name} than {first}: see {node}/{name}")
                files[f"{node}/{name}"] = node, name
    return files


def written_since(archive: bytes, listing: dict[str, str]) -> dict[str, str]:
    """A script that knows nothing of us saves beside itself, in the folder that was sent."""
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

    def dump(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()

    @classmethod
    def load(cls, folder: Path) -> ModelDescription:
        path = folder / DESCRIPTION
        if not path.is_file():
            raise FormatError(f"{folder} is not a model folder: it has no {DESCRIPTION}")
        return cls(**load_versioned(path.read_bytes(), FORMAT, str(path)))
