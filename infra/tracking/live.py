"""Sends a run's curves to MLflow while it trains."""

from __future__ import annotations

import json
import queue
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gpuflow.core.progress import GpusSampled, MetricsLogged, StepsTaken, Update, listening
from gpuflow.core.run.run import Run
from gpuflow.infra.tracking.export import PROGRAM, TRAINERS_LOSS, program_variables

_CLOSING_SECONDS = 5


@contextmanager
def live_curves(run: Run, uri: str) -> Iterator[None]:
    """Send curves to MLflow during the block, never waiting for it. The export fills any gaps."""
    process = subprocess.Popen(
        PROGRAM,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=program_variables(),
        text=True,
    )
    lines: queue.SimpleQueue[Any] = queue.SimpleQueue()
    lines.put({"uri": uri, "store": run.store.location, "run_id": run.id, "is_live": True})

    def hear(update: Update) -> None:
        match update:
            case _ if process.poll() is not None:
                return
            case StepsTaken(step, loss):
                lines.put({TRAINERS_LOSS: [(step, loss)]})
            case MetricsLogged(curves):
                lines.put(curves)
            case GpusSampled():
                lines.put({name: c[-1:] for name, c in run.record.history.gpu_curves.items()})

    def send() -> None:
        assert process.stdin
        with suppress(OSError), process.stdin:
            for line in iter(lines.get, None):
                print(json.dumps(line), file=process.stdin, flush=True)

    def take_id() -> None:
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                if line.startswith('{"mlflow_run_id"'):
                    run.record.mlflow_run_id = json.loads(line)["mlflow_run_id"]

    for work in (send, take_id):
        threading.Thread(target=work, daemon=True).start()
    try:
        with listening(hear):
            yield
    finally:
        lines.put(None)
        # Machines may be billing, so only a run that is left to train on waits for its last points.
        with suppress(subprocess.TimeoutExpired):
            process.wait(_CLOSING_SECONDS * run.detaches)
        process.kill()
        process.wait()
