"""Starts a runner on a node that the controller reaches, detached from the connection."""

from __future__ import annotations

import os
import socket
import time
import traceback
from pathlib import Path
from typing import Any

from ..formats.events import JOURNAL, Journal
from ..formats.launch import Launch
from ..formats.storage import FolderStorage
from .host import Host
from .relay import SOCKET, Relay
from .runner import Runner


def start(
    launch: str, host: dict[str, Any], store: str, sees_store: bool, now: float
) -> dict[str, int]:
    """Returns the leader's port, and where this runner's events begin in the journal."""
    document, node = Launch.load(launch.encode()), Host(**host, clock_offset=time.time() - now)
    attempt = node.attempt(document.number)
    attempt.mkdir(0o700, parents=True, exist_ok=True)
    os.chdir(attempt)
    Path(JOURNAL).touch(0o600)
    offset = Path(JOURNAL).stat().st_size
    # This socket accepts connections for exactly as long as the runner lives.
    Path(SOCKET).unlink(missing_ok=True)
    server = socket.create_server(SOCKET, family=socket.AF_UNIX)
    runner, journal = Runner(document, node), Journal(attempt)
    if os.fork():
        return {"port": node.port, "offset": offset}
    try:
        os.setsid()
        for stream in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        relay = Relay(server, store, journal)
        runner.run(FolderStorage(Path(store)) if sees_store else relay)
    except BaseException:
        journal.note(traceback.format_exc())
    finally:
        os._exit(0)
