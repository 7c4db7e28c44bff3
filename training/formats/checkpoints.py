"""Checkpoints: the saves on a node, and in the store numbered folders, each with a manifest."""

from __future__ import annotations

import re
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from .files import FormatError, dump_versioned, load_versioned
from .storage import Storage

FORMAT = 1
MANIFEST = "manifest.json"
# The runner puts this in a save that it is uploading.
CLAIM = ".claimed"

_KEEP_NEWEST = 2
_KEEP_SECONDS = 20
KEPT_CHECKPOINTS = 2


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

    @property
    def owners(self) -> int:
        return len({file.owner for file in self.files})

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


@dataclass(frozen=True)
class StoredCheckpoint:
    folder: str
    checkpoint: Checkpoint

    def __str__(self) -> str:
        if self.checkpoint.step is None:
            return f"checkpoint {int(self.folder.rpartition('/')[2])}"
        return f"the checkpoint of step {self.checkpoint.step:,}"

    def key(self, file: SavedFile) -> str:
        return f"{self.folder}/{file.owner}/{file.path}"


class CheckpointStore:
    def __init__(self, store: Storage, folder: str, note: Callable[[str], None]) -> None:
        self._store, self._folder, self._note = store, folder, note

    def newest(self) -> StoredCheckpoint | None:
        """The newest that was committed. Its files are not checked."""
        return next(iter(self._committed()), None)

    def newest_sound(
        self, find_damage: Callable[[StoredCheckpoint], str | None]
    ) -> StoredCheckpoint | None:
        """`find_damage` reads a checkpoint, and returns the key of a damaged file if it has one."""
        for stored in self._committed():
            if (damaged := find_damage(stored)) is None:
                return stored
            self._set_aside(stored.folder, damaged)
        return None

    def begin(self, checkpoint: Checkpoint) -> StoredCheckpoint:
        last = max(map(int, self._numbers()), default=0)
        return StoredCheckpoint(f"{self._folder}/{last + 1:06d}", checkpoint)

    def carry_over(
        self, previous: StoredCheckpoint | None, new: StoredCheckpoint, file: SavedFile
    ) -> bool:
        """Copy an unchanged file within the store. False if it has to come from its node."""
        if previous is None or file not in previous.checkpoint.files:
            return False
        try:
            self._store.copy(previous.key(file), new.key(file))
        except FileNotFoundError:
            return False
        return True

    def commit(self, new: StoredCheckpoint) -> None:
        self._store.write(f"{new.folder}/{MANIFEST}", new.checkpoint.dump())
        kept = {each.folder for each in self._committed()[:KEPT_CHECKPOINTS]}
        for folder in (f"{self._folder}/{number}" for number in self._numbers()):
            if folder not in kept:
                self._store.delete(f"{folder}/{MANIFEST}")
                self._store.delete(folder)

    def _numbers(self) -> list[str]:
        return [name for name in self._store.children(self._folder) if name.isdigit()]

    def _committed(self) -> list[StoredCheckpoint]:
        found = []
        for number in sorted(self._numbers(), key=int, reverse=True):
            folder = f"{self._folder}/{number}"
            if (data := self._store.read(f"{folder}/{MANIFEST}")) is not None:
                try:
                    found.append(StoredCheckpoint(folder, Checkpoint.load(data)))
                except FormatError:
                    self._set_aside(folder, f"{folder}/{MANIFEST}")
        return found

    def _set_aside(self, folder: str, damaged_key: str) -> None:
        """Without its manifest it no longer counts as one of those kept."""
        damaged = self._store.url(damaged_key)
        self._note(f"The checkpoint file {damaged} is damaged, and is passed over")
        self._store.delete(f"{folder}/{MANIFEST}")
