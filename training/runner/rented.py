"""Watches a rented machine for a spot notice, and ends the machine when its work is stored."""

from __future__ import annotations

import json
import shutil
import subprocess
import threading
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..formats.events import Journal
from ..formats.launch import STAY
from .machine import NodeInfo
from .signing import aws_headers

_NOTICE_SECONDS = 2.0
# The machine's timer looks for this. It keeps trying until the machine has gone.
_DONE = Path("/etc/gpuflow/signals/done")


def watch_for_notice(journal: Journal, line: str, is_halted: threading.Event) -> None:
    if not shutil.which("curl"):
        return journal.note("It has no curl, with which to hear that the cloud is about to take it")
    while not is_halted.wait(_NOTICE_SECONDS):
        if not subprocess.run(line, shell=True, capture_output=True).returncode:
            journal.tell("preempted")
            return


def start_ending(host: NodeInfo, seconds: float) -> None:
    """Start a process that ends the machine, unless a controller ends that process first."""
    nothing, request = subprocess.DEVNULL, {"seconds": seconds, "release": host.release}
    ender = subprocess.Popen([*host.runner, "end"], stdin=subprocess.PIPE, stdout=nothing)
    assert ender.stdin
    with ender.stdin:
        ender.stdin.write(json.dumps(request).encode())


def end_machine(seconds: float, release: dict[str, Any] | None) -> None:
    """End this machine after some time. It runs in the folder of the attempt that is over."""
    time.sleep(seconds)
    # A controller is replacing another node, and has further use for this one.
    with suppress(OSError, ValueError):
        while time.time() < Path(STAY).stat().st_mtime + float(Path(STAY).read_text()):
            time.sleep(1)
    for url in release["urls"] if release else ():
        assert release
        for pause in (5, 20, 0):
            with suppress(OSError):
                headers = aws_headers("GET", url, release["credentials"], "ec2")
                urllib.request.urlopen(urllib.request.Request(url, None, headers), None, 20).close()
                break
            time.sleep(pause)
    _DONE.touch()
