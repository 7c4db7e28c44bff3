"""A detached process that ends a run once its lease has lapsed. Arguments: store, run, time."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from gpuflow.core.errors import GpuflowError
from gpuflow.core.run.lease import has_live_owner
from gpuflow.core.run.run import Run
from gpuflow.core.store import open_store

_RETRY_SECONDS = 60


def start_watchdog(run: Run) -> subprocess.Popen[bytes]:
    """With this, `--keep` ends on time even if no reaper is scheduled."""
    # A store that is away is waited for, for as long as the machines may hold what it lacks.
    deadline = max((each.deadline or 0 for each in run.record.rentals), default=0)
    until = max(deadline or time.time() + run.kept_seconds, time.time()) + 3 * _RETRY_SECONDS
    argv = [sys.executable, "-P", "-m", __name__, run.store.location, run.id, str(until)]
    nothing = subprocess.DEVNULL
    return subprocess.Popen(
        argv, stdin=nothing, stdout=nothing, stderr=nothing, start_new_session=True
    )


@contextmanager
def watchdog_standing_by(run: Run) -> Iterator[None]:
    """Finishes the teardown if this process is killed within the block."""
    with ExitStack() as stack:
        # With no room for another process, teardown must still be tried.
        with suppress(OSError):
            stack.callback(stack.enter_context(start_watchdog(run)).kill)
        yield


def main(location: str, run_id: str, give_up_at: str) -> None:
    store = open_store(location)
    while time.time() < float(give_up_at):
        # What goes wrong is in the run's log, and the next try may do better.
        with suppress(GpuflowError, OSError):
            while has_live_owner(store, run_id):
                time.sleep(2 * store.poll_seconds)
            from gpuflow.infra.lifecycle.reaper import reap_run

            reap_run(store, run_id)
            return
        time.sleep(_RETRY_SECONDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
