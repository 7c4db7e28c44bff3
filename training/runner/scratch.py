"""Gives a runner a folder on a node that outlives its job, and removes those left behind."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK = "lock"


@contextmanager
def own_folder(scratch: str) -> Iterator[str]:
    remove_abandoned(scratch)
    with (
        tempfile.TemporaryDirectory(
            "", _prefix(), _top(scratch), ignore_cleanup_errors=True
        ) as own,
        Path(own, "new-lock").open("w") as lock,
    ):
        # Where the file system has no locks, nobody can take the folder for abandoned.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            Path(lock.name).rename(Path(own, _LOCK))
        yield own


def remove_abandoned(scratch: str) -> None:
    for folder in Path(_top(scratch)).glob(f"{_prefix()}*"):
        with suppress(OSError), (folder / _LOCK).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)


def _top(scratch: str) -> str:
    return os.path.expandvars(scratch) or tempfile.gettempdir()


def _prefix() -> str:
    """Return a prefix for this user and node, as nodes may share a disk but not its locks."""
    return f"gpuflow-{os.getuid()}@{os.uname().nodename}@"
