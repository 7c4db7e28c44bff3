"""Says where gpuflow keeps its own files on this machine."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

_ABANDONED_SECONDS = 3 * 86400


def gpuflow_home() -> Path:
    given = os.environ.get("GPUFLOW_HOME")
    return Path(given).expanduser().resolve() if given else platformdirs.user_data_path("gpuflow")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder in gpuflow's home, as the system's is often small or in memory."""
    root = gpuflow_home() / "scratch"
    root.mkdir(parents=True, exist_ok=True)
    for leftover in root.iterdir():
        with suppress(OSError):
            # A process that was killed could not remove its own.
            if time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(leftover)
    with tempfile.TemporaryDirectory(dir=root) as folder:
        yield Path(folder)
