"""Starts torchrun on the other nodes as soon as the first node's is listening.

One that is refused backs off for up to a second, which half of all starts would lose.
"""

from __future__ import annotations

import os
import socket
import time
from contextlib import suppress

from torch.distributed import run

# After that, torchrun's own patience takes over.
_WAIT_SECONDS = 10


def main(arguments: list[str]) -> None:
    first = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    deadline = time.monotonic() + _WAIT_SECONDS
    while os.environ["GPUFLOW_NODE_RANK"] != "0" and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(first, 1):
            break
        time.sleep(0.02)
    run.main(arguments)
