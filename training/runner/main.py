"""Entry point of the archive that nodes are given: `python runner.pyz COMMAND [ARGUMENT...]`."""

from __future__ import annotations

import atexit
import gc
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

# These read their arguments as JSON from standard input, which keeps secrets off command lines
# and disks, and print their answer as JSON.
_REQUESTS = ("start", "describe", "gpus", "check-gpus", "survey")
_SCHEDULED = ("vertex", "databricks", "spark-task")


def main() -> None:
    command, *arguments = sys.argv[1:]
    # What an import creates stays for good. Not searching it for garbage saves start-up time.
    gc.disable()
    function = _function(command)
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)
    if command in _REQUESTS:
        # On a line of its own, in case a library has printed something.
        print("\n" + json.dumps(function(**json.load(sys.stdin))))
    elif command == "torchrun":
        function(arguments)
    else:
        function(Path(arguments[0]), *arguments[1:])


def _function(command: str) -> Callable[..., Any]:
    """Each command imports only what it needs, so that the short ones start fast."""
    if command == "start":
        from .detached import start

        return start
    if command == "connect":
        from .relay import bridge

        return bridge
    if command in ("describe", "gpus"):
        from . import machine

        return machine.describe if command == "describe" else machine.visible_gpus
    if command == "survey":
        from .survey import survey

        return survey
    if command == "rank":
        from .process import run_rank

        return run_rank
    if command == "rehearse":
        from . import rehearse

        return rehearse.main
    if command == "torchrun":
        from torch.distributed import run

        return run.main
    if command in _SCHEDULED:
        from .scheduled import on_spark_driver, on_spark_worker, on_vertex

        return (on_vertex, on_spark_driver, on_spark_worker)[_SCHEDULED.index(command)]
    if command in ("check", "check-gpus"):
        from ..trainer import check

        return check.main if command == "check" else check.check_gpus
    from ..trainer import champion, main

    return {"train": main.main, "score": champion.main}[command]
