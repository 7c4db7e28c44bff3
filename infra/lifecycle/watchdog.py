"""Runs a detached process that ends a run whose lease has lapsed, or an expired idle cluster.

Arguments: the store, the run, when to give up, and any such cluster.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from gpuflow.core import clock
from gpuflow.core.errors import GpuflowError
from gpuflow.core.progress import tolerated
from gpuflow.core.run.cluster import find_cluster
from gpuflow.core.run.lease import has_live_owner
from gpuflow.core.run.run import Run
from gpuflow.core.store import Store, open_store

_RETRY_SECONDS = 60
# This machine may sleep through the time.
_ASLEEP_SECONDS = 4 * 86400


def start_watchdog(run: Run) -> subprocess.Popen[bytes]:
    """Start a process that ends the run's machines on time, even if no reaper is scheduled."""
    # A store that is away is waited for, for as long as the machines may hold what it lacks.
    deadline = max((each.deadline or 0 for each in run.record.rentals), default=0)
    until = max(deadline or clock.now() + run.kept_seconds, clock.now()) + 3 * _RETRY_SECONDS
    return _start(run, until)


def watch_idle_cluster(run: Run) -> None:
    """Start a process that removes what idle machines leave when they end, such as a network."""
    if run.record.cluster and run.record.warm_until:
        until = run.record.warm_until.timestamp() + _ASLEEP_SECONDS
        with tolerated("`gpuflow reap` has to remove what the idle machines leave"):
            _start(run, until, run.record.cluster)


def _start(run: Run, until: float, *cluster: str) -> subprocess.Popen[bytes]:
    argv = [sys.executable, "-P", "-m", __name__, run.store.location, run.id, str(until), *cluster]
    nothing = subprocess.DEVNULL
    return subprocess.Popen(
        argv, stdin=nothing, stdout=nothing, stderr=nothing, start_new_session=True
    )


@contextmanager
def watchdog_standing_by(run: Run) -> Iterator[None]:
    """Have a watchdog finish the teardown if this process is killed within the block."""
    with ExitStack() as stack:
        # With no room for another process, teardown must still be tried.
        with suppress(OSError):
            stack.callback(stack.enter_context(start_watchdog(run)).kill)
        yield


def main(location: str, run_id: str, give_up_at: str, cluster_id: str | None = None) -> None:
    store = open_store(location)
    for _ in clock.Polls(_RETRY_SECONDS):
        if clock.now() > float(give_up_at):
            return
        # What goes wrong is in the run's log, and the next try may do better.
        with suppress(GpuflowError, OSError):
            return _end_idle(store, run_id, cluster_id) if cluster_id else _end_run(store, run_id)


def _end_run(store: Store, run_id: str) -> None:
    while has_live_owner(store, run_id):
        clock.current().sleep(2 * store.poll_seconds)
    from gpuflow.infra.lifecycle.reaper import reap_run
    from gpuflow.infra.tracking.export import log_to_mlflow

    reap_run(store, run_id, on_end=log_to_mlflow)


def _end_idle(store: Store, run_id: str, name: str) -> None:
    while (cluster := find_cluster(store, name)) and cluster.is_idle and cluster.run_id == run_id:
        if cluster.seconds_left <= 0:
            from gpuflow.infra.lifecycle.reaper import reap_cluster

            if reap_cluster(store, name):
                return
        clock.current().sleep(store.poll_seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
