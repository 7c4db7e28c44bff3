"""Finds a run's processes by the marker in their environment, and ends them."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from gpuflow.core.errors import TryAgain
from gpuflow.infra.remote.node import MARKER

_GRACE_SECONDS = 5.0
_DEADLINE_SECONDS = 30.0


def end_marked(folder: Path, grace_seconds: float = _GRACE_SECONDS) -> None:
    """End the processes of every node at or below `folder`, and their descendants."""
    start = time.monotonic()
    asked: set[psutil.Process] = set()
    # Looking again each time catches what was started meanwhile.
    while alive := set(filter(_is_running, _marked(folder) | asked)):
        waited = time.monotonic() - start
        if waited > _DEADLINE_SECONDS:
            pids = ", ".join(str(process.pid) for process in alive)
            raise TryAgain(f"These processes do not end, even on SIGKILL: {pids}")
        for process in alive:
            with suppress(psutil.Error):
                if waited >= grace_seconds:
                    process.kill()
                elif process not in asked:
                    process.terminate()
                    # A shell on a terminal ignores that.
                    if process.terminal():
                        process.send_signal(signal.SIGHUP)
        asked |= alive
        time.sleep(0.05)


def _marked(folder: Path) -> set[psutil.Process]:
    found = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            marker = process.environ().get(MARKER)
            if marker and pid != os.getpid() and Path(marker).is_relative_to(folder):
                # A child may have been given an environment of its own.
                found |= {process, *process.children(recursive=True)}
    return found


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
