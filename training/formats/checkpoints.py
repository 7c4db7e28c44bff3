"""Checkpoints: the saves on a node, and in the store numbered folders, each with a manifest."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .files import FormatError, dump_versioned, load_versioned
from .storage import Storage

# Format 2 is that of a manifest which names files of earlier checkpoints.
FORMAT = 2
MANIFEST = "manifest.json"
# The runner puts this in a save that it is uploading.
CLAIM = ".claimed"

# Small saves may follow each other faster than the leader can claim one, so several are kept.
SPARE_BYTES = 50_000_000
_SPARE_SAVES = 100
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


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


def pattern_of(name: str) -> str:
    """The name that a file shares with its counterparts in other saves."""
    return re.sub(r"\d+(\.\d+)?", "#", name)


def save_folder(attempt: Path, number: int) -> Path:
    return attempt / "saves" / f"{number:09d}"


def saves_of(attempt: Path) -> list[Path]:
    """Newest first."""
    return sorted((attempt / "saves").glob("*"), reverse=True)


def is_claimed(save: Path) -> bool:
    return (save / CLAIM).exists()


def bytes_in(save: Path) -> int:
    with suppress(FileNotFoundError):
        return sum(file.stat().st_size for file in save.rglob("*"))
    return 0


def prune_saves(attempt: Path, but: Path) -> None:
    """Beside that save, keep the one that is being uploaded or else the newest, and small ones."""
    others, total = [each for each in saves_of(attempt) if each != but], 0
    kept = [*filter(is_claimed, others)] or others[:1]
    for number, save in enumerate(others):
        total += bytes_in(save)
        if (total > SPARE_BYTES or number > _SPARE_SAVES) and save not in kept:
            shutil.rmtree(save, ignore_errors=True)


@dataclass(frozen=True)
class StoredCheckpoint:
    folder: str
    checkpoint: Checkpoint
    # The files that had been stored before: by its checksum, each one's path beside `folder`.
    reused: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.checkpoint.step is None:
            return f"checkpoint {int(self.folder.rpartition('/')[2])}"
        return f"the checkpoint of step {self.checkpoint.step:,}"

    def key(self, file: SavedFile) -> str:
        if earlier := self.reused.get(file.sha256):
            return f"{self.folder.rpartition('/')[0]}/{earlier}"
        return f"{self.folder}/{file.owner}/{file.path}"

    def manifest(self) -> bytes:
        if not self.reused:
            return dump_versioned(asdict(self.checkpoint), 1)
        return dump_versioned(asdict(self.checkpoint) | {"reused": self.reused}, FORMAT)

    @classmethod
    def load(cls, folder: str, manifest: bytes) -> StoredCheckpoint:
        document = load_versioned(manifest, FORMAT, "The checkpoint manifest")
        try:
            files = [SavedFile(**entry) for entry in document["files"]]
            return cls(folder, Checkpoint(files, document["step"]), document.get("reused", {}))
        except (KeyError, TypeError):
            raise FormatError("The checkpoint manifest is incomplete") from None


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

    def begin(
        self, checkpoint: Checkpoint, previous: StoredCheckpoint | None = None
    ) -> StoredCheckpoint:
        """The files that `previous` has too stay where they are, and need no upload."""
        last, reused = max(map(int, self._numbers()), default=0), {}
        if previous:
            sizes, wanted = self._store.sizes(self._folder), {f.sha256 for f in checkpoint.files}
            for file in previous.checkpoint.files:
                path = previous.key(file).removeprefix(f"{self._folder}/")
                if file.sha256 in wanted and sizes.get(path) == file.size:
                    reused[file.sha256] = path
        return StoredCheckpoint(f"{self._folder}/{last + 1:06d}", checkpoint, reused)

    def commit(self, new: StoredCheckpoint) -> None:
        self._store.write(f"{new.folder}/{MANIFEST}", new.manifest())
        self.prune()

    def prune(self) -> None:
        """Delete all but the newest checkpoints, and the earlier files that those reuse."""
        kept = self._committed()[:KEPT_CHECKPOINTS]
        reused = {path for each in kept for path in each.reused.values()}
        for number in self._numbers():
            if (folder := f"{self._folder}/{number}") in (each.folder for each in kept):
                continue
            if not any(path.startswith(f"{number}/") for path in reused):
                self._store.delete(f"{folder}/{MANIFEST}")
                self._store.delete(folder)
                continue
            # The manifest goes first.
            for name in sorted(self._store.sizes(folder), key=lambda name: name != MANIFEST):
                if f"{number}/{name}" not in reused:
                    self._store.delete(f"{folder}/{name}")

    def _numbers(self) -> list[str]:
        return [name for name in self._store.children(self._folder) if name.isdigit()]

    def _committed(self) -> list[StoredCheckpoint]:
        found = []
        for number in sorted(self._numbers(), key=int, reverse=True):
            folder = f"{self._folder}/{number}"
            # Where a node may not delete a file, it empties it.
            if data := self._store.read(f"{folder}/{MANIFEST}"):
                try:
                    found.append(StoredCheckpoint.load(folder, data))
                except FormatError:
                    self._set_aside(folder, f"{folder}/{MANIFEST}")
        return found

    def _set_aside(self, folder: str, damaged_key: str) -> None:
        """Without its manifest it no longer counts as one of those kept."""
        damaged = self._store.url(damaged_key)
        self._note(f"The checkpoint file {damaged} is damaged, and is passed over")
        self._store.delete(f"{folder}/{MANIFEST}")
