"""Holds a process back until torch's rendezvous is open.

If torch finds it closed, it backs off for up to a second, which half of all starts would lose.
"""

from __future__ import annotations

import os
import socket
import time
from contextlib import suppress

# After that, torch's own patience takes over.
_WAIT_SECONDS = 10


def wait_for_master() -> None:
    master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(master, 1):
            return
        time.sleep(0.02)
