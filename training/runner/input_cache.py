"""Keeps an input's files on a node for later runs, one by one, under keys that their tags give.

A program gets hard links to them. A file's name holds its size and time, so one that a program has
changed is known, and is fetched anew.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..formats.inputs import InputFile
from .diagnosis import Failure

UNFINISHED = ".unfinished"
_SUFFIX, _LOCK = ".input", "lock"
# Inputs leave this much of a disk to checkpoints and logs, or a twentieth of a small one.
_RESERVE_BYTES, _RESERVE_SHARE, _RESERVE_FILES = 2 << 30, 0.05, 1000


def key_of(file: InputFile) -> str:
    content = f"{file.path}\0{file.size}\0{file.tag}".encode(errors="surrogateescape")
    return hashlib.blake2b(content, digest_size=12).hexdigest()


def keep(path: str, size: int) -> None:
    """Take a file into the cache. Its name is its key and UNFINISHED."""
    # In the past, so that a write within this tick of the clock still shows.
    seconds = int(time.time()) - 2
    os.utime(path, (seconds, seconds))
    os.replace(path, f"{path.removesuffix(UNFINISHED)}.{size}-{seconds}")  # noqa: PTH105


class InputCache:
    def __init__(self, caches: Path, series: str) -> None:
        self.folder = caches / f"{series}{_SUFFIX}"
        self.files = self.folder / "files"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for other runs on this machine that use the same input."""
        self.files.mkdir(parents=True, exist_ok=True)
        with (self.folder / _LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.files.mkdir(exist_ok=True)
            # The cache drops first what has gone unused for longest.
            os.utime(self.folder)
            yield

    def sound_files(self, current: Collection[str]) -> dict[str, str]:
        """Return the paths of the unchanged files by their keys. Drop those not `current`."""
        found = {}
        for entry in list(os.scandir(self.files)):
            key, _, stamp = entry.name.partition(".")
            if key in current and not stamp[:1].isdigit():
                # What is unfinished, or unpacked.
                continue
            status = entry.stat()
            if key in current and stamp == f"{status.st_size}-{status.st_mtime_ns / 1e9:.15g}":
                found[key] = entry.path
            elif entry.is_dir():
                shutil.rmtree(entry.path)
            else:
                Path(entry.path).unlink()
        return found

    def require_room(self, size: int, files: int = 1) -> None:
        """Raise unless the disk has room to spare, if need be without other inputs' files."""
        if self._has_room(size, files):
            return
        others = {*self.folder.parent.glob(f"*{_SUFFIX}")} - {self.folder}
        for other in sorted(others, key=lambda each: each.stat().st_mtime):
            with suppress(OSError), (other / _LOCK).open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other / self.files.name)
            if self._has_room(size, files):
                return
        raise Failure(
            f"it needs {size / 1e9:.3g} GB more, and the disk that holds {self.folder.parent} "
            f"has {shutil.disk_usage(self.folder).free / 1e9:.3g} GB free, or no room for more "
            "files. Some is kept for checkpoints. Free some space, or raise target.disk_gb."
        )

    def _has_room(self, size: int, files: int) -> bool:
        disk = os.statvfs(self.folder)
        reserve = min(_RESERVE_BYTES, _RESERVE_SHARE * disk.f_blocks * disk.f_frsize)
        # Some file systems count no inodes.
        has_inodes = not disk.f_files or disk.f_favail > files + _RESERVE_FILES
        return has_inodes and size + files * disk.f_frsize + reserve < disk.f_bavail * disk.f_frsize
