"""Serves jobs from this process, with no work pool."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable

import prefect
from prefect.settings import PREFECT_API_URL, temporary_settings

from gpuflow.core.errors import BadInput
from gpuflow.core.job.schema import Job
from gpuflow.deployments.building import reaper_deployment, stores_of, training_deployment
from gpuflow.flows.api import existing_api
from gpuflow.flows.server import LocalServer
from gpuflow.tasks.reporting import check_notify

_USUAL_PORT = 4200


def serve_jobs(
    jobs: list[Job], port: int | None, reap_seconds: float, say: Callable[[str], None]
) -> None:
    """Serve the jobs' deployments until interrupted, which pauses their schedules."""
    stores = stores_of(jobs)
    url = existing_api()
    if url and port:
        raise BadInput(f"--port is for a server of serve's own, and there is one at {url}")
    url = os.environ["PREFECT_API_URL"] = url or _start_server(port, say)
    with temporary_settings({PREFECT_API_URL: url}):
        for job in jobs:
            check_notify(job)
        deployments = [
            *map(training_deployment, jobs),
            *(reaper_deployment(store, reap_seconds) for store in stores),
        ]
        say(f"Serving to {url}. Ctrl-C stops, and cancels the runs that are under way.")
        for job in jobs:
            say(describe_deployment(job))
        # One slot for each, so that long trainings cannot crowd out the reaper.
        prefect.serve(*deployments, limit=len(deployments), print_starting_message=False)


def describe_deployment(job: Job) -> str:
    name, when = f"distributed-training/{job.name}", "has no schedule"
    if job.schedule and (time := job.schedule.next_time()):
        when = f"runs next on {time:%a %Y-%m-%d at %H:%M} {job.schedule.timezone}"
    return f"{name} {when}. To start it now:\n  prefect deployment run {name} --watch"


def _start_server(port: int | None, say: Callable[[str], None]) -> str:
    try:
        listener = socket.create_server(("127.0.0.1", port or _USUAL_PORT))
    except OSError as error:
        if port:
            raise BadInput(f"--port {port}: {os.strerror(error.errno or 0)}") from None
        listener = socket.create_server(("127.0.0.1", 0))
    say("No Prefect API is configured, so a server is started here")
    server = LocalServer("persistent", listener)
    server.wait_until_healthy()
    server.advertise()
    say(f"Prefect's UI is at {server.address}. For the prefect command:")
    say(f"  export PREFECT_API_URL={server.url}")
    return server.url
