"""Removes all that the run has created."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpuflow.core.progress import note
from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.infra.lifecycle.teardown import teardown_run
from gpuflow.infra.lifecycle.watchdog import watch_idle_cluster
from gpuflow.tasks.stage import run_as_task

# Not limits.retries: teardown is retried even for a job that sets that to 0.
_RETRIES = 3


def teardown(context: RunContext) -> Exception | None:
    """Tear down. Return any error instead of raising it, so that the run's own error survives."""
    attempted = False

    def work() -> None:
        nonlocal attempted
        attempted = True
        context.wait_regardless(teardown_run(context.run, context.borrowed))
        if context.run.record.warm_until:
            watch_idle_cluster(context.run)
        else:
            note("Nothing of the run is left on its nodes")

    try:
        run_as_task("teardown", work, _RETRIES, context.run.record.stages)
    except Exception as error:
        if attempted:
            return error
        # Prefect could not start the task, which is no reason to leave machines running.
        try:
            work()
        except Exception as direct:
            return direct
    return None


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Keep signals from interrupting the block, as a second Ctrl-C must not cut teardown short."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    # Not SIG_IGN, which the processes that teardown starts would inherit.
    before = {number: signal.signal(number, lambda *_: None) for number in signals}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
