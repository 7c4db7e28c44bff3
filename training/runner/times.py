"""Gives restored files the times at which they were saved, and tells whether they are then read."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..formats.checkpoints import SavedFile

_SECOND = 10**9


def restore_times(folder: Path, files: Sequence[SavedFile]) -> None:
    """Date each file as it was saved, and each folder as its newest file.

    Files that were stored with no time are dated in the order of the numbers in their names.
    """
    undated = sorted((file.path for file in files if file.modified_ns is None), key=_by_numbers)
    first = time.time_ns() - (len(undated) + 1) * _SECOND
    times = {file.path: file.modified_ns for file in files if file.modified_ns is not None}
    times |= {path: first + at * _SECOND for at, path in enumerate(undated)}
    # The newest comes last, and so leaves its time on the folders above it.
    for path, modified in sorted(times.items(), key=lambda item: item[1]):
        for part in (Path(path), *Path(path).parents[:-1]):
            set_time(folder / part, modified)


def set_time(path: Path, modified_ns: int) -> None:
    # With its last access before its last change, even a `relatime` mount records the next read.
    with suppress(FileNotFoundError):
        os.utime(path, ns=(modified_ns - _SECOND, modified_ns), follow_symlinks=False)


def was_read(path: Path, modified_ns: int) -> bool | None:
    """Return whether the file was read since it was restored, or None if that cannot be told."""
    with suppress(FileNotFoundError):
        status = path.stat()
        if status.st_atime_ns > modified_ns:
            # A file that has been written since may be a new one.
            return True if status.st_mtime_ns == modified_ns else None
    return False


def records_reads(probe: Path) -> bool:
    """Return whether the file system notes when a file is read. `probe` is a free name on it."""
    probe.write_bytes(b"?")
    set_time(probe, time.time_ns() - 60 * _SECOND)
    modified = probe.stat().st_mtime_ns
    probe.read_bytes()
    is_recorded = bool(was_read(probe, modified))
    probe.unlink()
    return is_recorded


def _by_numbers(path: str) -> list[tuple[int, str]]:
    return [(int(digits or -1), text) for text, digits in re.findall(r"(\D*)(\d*)", path)]
