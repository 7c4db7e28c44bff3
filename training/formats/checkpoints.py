"""Checkpoints: the saves on a node, and in the store numbered folders, each with a manifest."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from . import upgrades
from .files import FormatError, dump_versioned, load_versioned
from .storage import Storage

FORMAT = 2
MANIFEST = "manifest.json"
# The runner puts this in a save that it is uploading.
CLAIM = ".claimed"

# Small saves may follow each other faster than the leader can claim one, so several are kept.
SPARE_BYTES = 50_000_000
_SPARE_SAVES = 100
KEPT_CHECKPOINTS = 2
# A script may also save in these places. Each has a folder among the run's checkpoints.
WORKDIR, OUTPUT_DIR = "workdir", "output"
OTHER_PLACES = {WORKDIR: "the working folder", OUTPUT_DIR: "the output folder"}


@dataclass(frozen=True)
class SavedFile:
    # The rank that wrote it or, in a script's checkpoint, the node.
    owner: int
    path: str
    size: int
    sha256: str
    # When a script wrote it, in nanoseconds since 1970.
    modified_ns: int | None = field(default=None, compare=False)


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
    """Return a file's name with its numbers masked, to match it with those of other saves."""
    return re.sub(r"\d+(\.\d+)?", "#", name)


def save_folder(attempt: Path, number: int) -> Path:
    return attempt / "saves" / f"{number:09d}"


def saves_of(attempt: Path) -> list[Path]:
    """Return the folders of an attempt's saves, newest first."""
    return sorted((attempt / "saves").glob("*"), reverse=True)


def is_claimed(save: Path) -> bool:
    return (save / CLAIM).exists()


def bytes_in(save: Path) -> int:
    with suppress(FileNotFoundError):
        return sum(file.stat().st_size for file in save.rglob("*"))
    return 0


def prune_saves(attempt: Path, but: Path) -> None:
    """Delete old saves. Keep `but`, the one being uploaded or else the newest, and small ones."""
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
    # The numbers of earlier checkpoints that were passed over, and that are never pruned.
    spared: list[str] = field(default_factory=list)

    @property
    def number(self) -> str:
        return self.folder.rpartition("/")[2]

    def __str__(self) -> str:
        if place := OTHER_PLACES.get(Path(self.folder).parent.name):
            return f"{place}'s save {int(self.number)}"
        if self.checkpoint.step is None:
            return f"checkpoint {int(self.number)}"
        return f"the checkpoint of step {self.checkpoint.step:,}"

    def key(self, file: SavedFile) -> str:
        if earlier := self.reused.get(file.sha256):
            return f"{self.folder.rpartition('/')[0]}/{earlier}"
        return f"{self.folder}/{file.owner}/{file.path}"

    def manifest(self) -> bytes:
        document = asdict(self.checkpoint)
        times = [file.pop("modified_ns") for file in document["files"]]
        document |= {"reused": self.reused, "spared": self.spared, "times": times}
        return dump_versioned(document, FORMAT)

    @classmethod
    def load(cls, folder: str, manifest: bytes) -> StoredCheckpoint:
        stored = load_versioned(manifest, FORMAT, "The checkpoint manifest")
        document = upgrades.checkpoint_manifest(stored)
        try:
            entries = zip(document["files"], document["times"], strict=True)
            files = [SavedFile(**entry, modified_ns=time) for entry, time in entries]
            reused, spared = document["reused"], document["spared"]
            return cls(folder, Checkpoint(files, document["step"]), reused, spared)
        except (KeyError, TypeError, ValueError):
            raise FormatError("The checkpoint manifest is incomplete") from None


class CheckpointStore:
    def __init__(self, store: Storage, folder: str, note: Callable[[str], None]) -> None:
        self._store, self._folder, self._note = store, folder, note
        self._spared: set[str] = set()

    def spare(self, stored: StoredCheckpoint) -> None:
        """Keep a checkpoint for good, although later checkpoints do not build on it."""
        self._spared.add(stored.number)

    def newest(self) -> StoredCheckpoint | None:
        """Return the newest committed checkpoint, without checking its files."""
        return next(iter(self.committed()), None)

    def newest_sound(
        self,
        find_damage: Callable[[StoredCheckpoint], str | None],
        among: Iterable[StoredCheckpoint] | None = None,
    ) -> StoredCheckpoint | None:
        """Return the newest checkpoint for which `find_damage` returns no damaged file's key."""
        for stored in self.committed() if among is None else among:
            if (damaged := find_damage(stored)) is None:
                return stored
            self._pass_over(stored.number, damaged)
        return None

    def begin(
        self, checkpoint: Checkpoint, previous: StoredCheckpoint | None = None
    ) -> StoredCheckpoint:
        """Start a new checkpoint. Files that `previous` has too are reused, with no upload."""
        last, reused = max(map(int, self._numbers()), default=0), {}
        if previous:
            sizes, wanted = self._store.sizes(self._folder), {f.sha256 for f in checkpoint.files}
            for file in previous.checkpoint.files:
                path = previous.key(file).removeprefix(f"{self._folder}/")
                if file.sha256 in wanted and sizes.get(path) == file.size:
                    reused[file.sha256] = path
        folder = f"{self._folder}/{last + 1:06d}"
        return StoredCheckpoint(folder, checkpoint, reused, sorted(self._spared))

    def commit(self, new: StoredCheckpoint) -> None:
        self._store.write(f"{new.folder}/{MANIFEST}", new.manifest())
        self.prune()

    def prune(self) -> None:
        """Delete the older checkpoints, but for the spared ones and the files that others reuse."""
        committed = self.committed()
        # This process may be paused, and a later owner store more meanwhile.
        newest = max((int(each.number) for each in committed), default=0)
        kept = [each for each in committed if each.number not in self._spared][:KEPT_CHECKPOINTS]
        kept += [each for each in committed if each.number in self._spared]
        reused = {path for each in kept for path in each.reused.values()}
        for number in self._numbers():
            folder = f"{self._folder}/{number}"
            is_kept = number in self._spared or folder in (each.folder for each in kept)
            if is_kept or int(number) > newest:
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

    def committed(self) -> list[StoredCheckpoint]:
        """Return all that have a manifest, newest first."""
        found = []
        for number in sorted(self._numbers(), key=int, reverse=True):
            folder = f"{self._folder}/{number}"
            # Where a node may not delete a file, it empties it.
            if data := self._store.read(f"{folder}/{MANIFEST}"):
                try:
                    found.append(StoredCheckpoint.load(folder, data))
                except FormatError:
                    self._pass_over(number, f"{folder}/{MANIFEST}")
        self._spared.update(number for each in found for number in each.spared)
        return found

    def _pass_over(self, number: str, damaged_key: str) -> None:
        """Skip a damaged checkpoint from now on, but keep it, as the reading may be at fault."""
        if number not in self._spared:
            damaged = self._store.url(damaged_key)
            self._note(f"The checkpoint file {damaged} is damaged, and is passed over")
        self._spared.add(number)
