"""A checkpoint's manifest, and the folders in which nodes keep saves until they are stored."""

from __future__ import annotations

import re
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from .files import FormatError, dump_versioned, load_versioned

FORMAT = 1
MANIFEST = "manifest.json"
# The runner puts this in a save that it is uploading.
CLAIM = ".claimed"

_KEEP_NEWEST = 2
_KEEP_SECONDS = 20


@dataclass(frozen=True)
class SavedFile:
    # The rank that wrote it or, in a script's checkpoint, the node.
    owner: int
    path: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Checkpoint:
    files: list[SavedFile]
    # Known for the built-in trainer only.
    step: int | None = None

    def dump(self) -> bytes:
        return dump_versioned(asdict(self), FORMAT)

    @classmethod
    def load(cls, data: bytes) -> Checkpoint:
        document = load_versioned(data, FORMAT, "The checkpoint manifest")
        try:
            return cls([SavedFile(**entry) for entry in document["files"]], document["step"])
        except (KeyError, TypeError):
            raise FormatError("The checkpoint manifest is incomplete") from None


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


def pattern_of(name: str) -> str:
    """The name that a file shares with its counterparts in other saves."""
    return re.sub(r"\d+(\.\d+)?", "#", name)


def save_folder(attempt: Path, number: int) -> Path:
    return attempt / "saves" / f"{number:09d}"


def prune_saves(attempt: Path) -> None:
    """Bound a node's disk use while the store cannot be reached."""
    for folder in sorted((attempt / "saves").iterdir())[:-_KEEP_NEWEST]:
        try:
            recent = time.time() - folder.stat().st_mtime < _KEEP_SECONDS
        except FileNotFoundError:
            continue
        if not recent and not (folder / CLAIM).exists():
            shutil.rmtree(folder, ignore_errors=True)
