"""Saves that a program makes in its working folder, as PyTorch's own tutorials do.

That folder may hold anything, so it is not watched as the checkpoint folder is. Its saves are
stored once an attempt has failed, and every node starts the next with them.
"""

from __future__ import annotations

import os
import posixpath
import threading
import time
from contextlib import suppress
from pathlib import Path

from ..formats.events import Journal
from ..formats.files import sha256_of
from ..formats.model import is_weights
from . import completeness

# In the run's checkpoints.
FOLDER = "workdir"
_POLL_SECONDS = 1.0
# Searching a folder with very many files takes no more than this share of the time.
_BUSY_SHARE = 0.02


def beside_weights(folder: Path) -> dict[str, str]:
    """Checksums by path. The other folders may hold a whole data set, and are not read."""
    places = (Path(at) for at, _, names in os.walk(folder) if any(map(is_weights, names)))
    files = (each for place in places for each in place.iterdir() if not each.is_symlink())
    return {str(each.relative_to(folder)): sha256_of(each) for each in files if each.is_file()}


def saves_among(folder: Path, written: dict[str, str]) -> dict[str, str]:
    """Weights, and what lies beside them, such as the number of the epoch. None if one is torn."""
    names = [name for name in written if not completeness.is_scratch(name, None)]
    places = {posixpath.dirname(name) for name in names if is_weights(name)}
    names = [n for n in names if posixpath.dirname(n) in places and not completeness.is_log(n)]
    is_torn = any(completeness.closes_properly(folder / name) is False for name in names)
    return {} if is_torn else {name: written[name] for name in names}


class WorkdirWatcher:
    """Warns of the first such save."""

    def __init__(self, attempt: Path, workdir: Path, checkpoints: Path) -> None:
        self._journal, self._workdir, self._checkpoints = Journal(attempt), workdir, checkpoints
        self._before = self._weights()

    def run(self, is_halted: threading.Event) -> None:
        pause = _POLL_SECONDS
        while not is_halted.wait(pause) and not self._uses_checkpoint_folder():
            began = time.monotonic()
            if new := self._weights() - self._before:
                self._journal.note(
                    f"Warning: {min(new)[0]} is in the working folder, and would be lost with its "
                    "machine. If it is a checkpoint, save it in $GPUFLOW_CHECKPOINT_DIR"
                )
                return
            pause = max(_POLL_SECONDS, (time.monotonic() - began) / _BUSY_SHARE)

    def _uses_checkpoint_folder(self) -> bool:
        return any(any(map(is_weights, names)) for _, _, names in os.walk(self._checkpoints))

    def _weights(self) -> set[tuple[str, int]]:
        found = set()
        for parent, _, names in os.walk(self._workdir):
            for path in (Path(parent, name) for name in names if is_weights(name)):
                with suppress(OSError):
                    found.add((str(path.relative_to(self._workdir)), path.stat().st_mtime_ns))
        return found
