"""Runs one node of a scheduler's job. `schedulers.py` finds out which node that is."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..formats.events import Journal
from ..formats.launch import ARCHIVE, LAUNCH, Launch
from ..formats.reports import Heartbeat, read_heartbeat
from ..formats.storage import FolderStorage, Storage
from .diagnosis import Failure, eviction
from .fence import FencedStorage
from .machine import NodeInfo
from .reporter import JOB_SECONDS, Reporter
from .runner import Runner
from .scratch import own_folder

# Nodes start as room is found for each. Once all have, `Meeting` allows far less.
_RENDEZVOUS_SECONDS = 24 * 3600
# Vertex AI and GKE mount the driver there, and only images that are built on NVIDIA's know it.
_DRIVER_PATHS = {"PATH": "/usr/local/nvidia/bin", "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}


@contextmanager
def job_node(
    rank: int, leader: str, port: int, secrets: dict[str, str], scratch: str = ""
) -> Iterator[NodeInfo]:
    """Give the node a folder of its own below `scratch`, for the length of the block."""
    for name, path in _DRIVER_PATHS.items():
        os.environ[name] = os.pathsep.join(filter(None, (os.environ.get(name), path)))
    with own_folder(scratch) as own:
        shutil.copyfile(sys.argv[0], Path(own, ARCHIVE))
        yield NodeInfo(rank, leader, port, _RENDEZVOUS_SECONDS, own, f"{own}/shards", secrets)


def open_folder(attempt: Path, is_mount: bool) -> tuple[Launch, Storage]:
    """Return the launch in an attempt's folder, and the store of which that folder is a part."""
    launch = Launch.load((attempt / LAUNCH).read_bytes())
    return launch, FolderStorage(Path(str(attempt).removesuffix(launch.keys.attempt)), is_mount)


def run_in_job(launch: Launch, host: NodeInfo, store: Storage) -> Heartbeat:
    """Run the node to its end, and return how it has ended. SIGTERM asks for a last save."""
    store = FencedStorage(store, launch.keys, host.now)
    try:
        store.require_current()
    except Failure as failure:
        sys.exit(str(failure))
    earlier = read_heartbeat(store, launch.keys.attempt, launch.nodes[0].name)
    if earlier and earlier.is_final:
        print("The job has ended already, and starting it again would change nothing")
        return earlier
    (attempt := host.attempt(launch.number)).mkdir(exist_ok=True)
    journal = Journal(attempt)
    journal.note(f"Started on {os.uname().nodename}")
    reporter, runner = Reporter(launch, host, store, JOB_SECONDS), Runner(launch, host)

    def evict(*_: object) -> None:
        _ignore_sigterm()
        host.is_evicted = True
        if not host.is_training:
            raise eviction()
        journal.tell("evicted")

    def flush(last: Heartbeat) -> None:
        _ignore_sigterm()
        reporter.finish(last)

    # Databricks may run a task on a thread other than the main one, which gets no signals.
    with suppress(ValueError):
        signal.signal(signal.SIGTERM, evict)
    return runner.run(store, flush)


def exit_if_failed(last: Heartbeat) -> None:
    """Exit with 1 after a failure. Databricks would take even an exit with 0 for a failure."""
    if last.cause:
        sys.exit(1)


def _ignore_sigterm() -> None:
    # SIG_IGN would be inherited by the programs that are yet to start.
    with suppress(ValueError):
        signal.signal(signal.SIGTERM, lambda *_: None)
