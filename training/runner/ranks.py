"""Starts a node's ranks of the built-in trainer, from one process that has imported torch.

torchrun would import torch, and then each rank would again. The ranks meet through torch's
`env://`. When one fails, the leader stops the others.
"""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from ..formats.events import Journal
from .peers import in_thread
from .process import Output
from .rendezvous import wait_for_master

FIRST_RANK = "GPUFLOW_FIRST_RANK"
# Set where a scheduler's notice is a SIGTERM to every process, after which the ranks have to save.
IGNORES_SIGTERM = "GPUFLOW_IGNORES_SIGTERM"


def fork_ranks(function: Callable[[Path], None], attempt: Path) -> None:
    if os.environ.get(IGNORES_SIGTERM):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # macOS's own libraries do not survive a fork.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    journal, first, ranks = Journal(attempt), int(os.environ[FIRST_RANK]), []
    for local in range(int(os.environ["LOCAL_WORLD_SIZE"])):
        reader, writer = context.Pipe(duplex=False)
        arguments = function, attempt, first + local, local, writer
        process = context.Process(target=_as_rank, args=arguments)  # type: ignore[attr-defined]
        process.start()
        writer.close()
        journal.tell("started", rank=first + local, pid=process.pid)
        ranks.append((Output(journal, first + local, os.environ), reader, process))

    def watch(output: Output, reader: Connection, process: multiprocessing.Process) -> int:
        return output.follow(reader.fileno(), lambda: _exit_code(process))

    # Threads start only now, since a fork would copy the locks that they hold.
    codes = [each.result() for each in [in_thread(watch, *rank) for rank in ranks]]
    # This process has only imported torch, which would take a quarter of a second to unload.
    os._exit(int(any(codes)))


def _as_rank(
    function: Callable[[Path], None], attempt: Path, rank: int, local: int, output: Connection
) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local))
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    # A crash in a library then says where Python was.
    faulthandler.enable()
    if rank:
        wait_for_master()
    function(attempt)


def _exit_code(process: multiprocessing.Process) -> int:
    process.join()
    assert process.exitcode is not None
    return process.exitcode
