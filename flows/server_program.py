"""Serves Prefect on an inherited socket until standard input closes.

Arguments: the socket, `temporary` or `persistent`, and a lock file.
The pipe closes however the process that holds it ends, so this one is never left behind.
"""

import gc
import os
import socket
import sys
import threading
import time
from typing import Any

_SHUTDOWN_SECONDS = 10


def main() -> None:
    servers: list[Any] = []

    def stop_with_owner() -> None:
        sys.stdin.buffer.read()
        for server in servers:
            server.should_exit = True
            time.sleep(_SHUTDOWN_SECONDS)
        os._exit(0)

    threading.Thread(target=stop_with_owner, daemon=True).start()
    gc.set_threshold(50_000)
    import uvicorn
    from filelock import FileLock
    from prefect.server.api.server import create_app

    # An ephemeral server has no scheduler and no UI.
    app = create_app(ephemeral=sys.argv[2] == "temporary", final=True)
    config = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            # Two servers must not migrate one database at once.
            with FileLock(sys.argv[3]):
                await super().startup(sockets)

    servers.append(Server(config))
    servers[0].run([socket.socket(fileno=int(sys.argv[1]))])
    os._exit(0)


if __name__ == "__main__":
    main()
