"""Implements `gpuflow serve` and `gpuflow deploy`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gpuflow.cli.terminal import SetOption, tell
from gpuflow.core.errors import BadInput
from gpuflow.core.job.document import parse_assignments, with_overrides
from gpuflow.core.job.schema import Job
from gpuflow.core.units import seconds_of

_SHORTEST_REAP_SECONDS = 10

JobFiles = Annotated[list[Path], typer.Argument(metavar="JOB...", help="YAML or JSON jobs.")]
ReapEvery = Annotated[
    str, typer.Option("--reap-every", metavar="DURATION", help="How often the reaper runs.")
]


def serve(
    job_files: JobFiles,
    assignments: SetOption = None,
    port: Annotated[
        int | None,
        typer.Option(
            min=1, max=65535, help="For the server that it starts. Default: 4200, if free."
        ),
    ] = None,
    reap_every: ReapEvery = "5m",
) -> None:
    """Run jobs on their schedules and on request, from this process."""
    from gpuflow.data.checks import check_inputs
    from gpuflow.infra.targets.preflight import check_installed

    jobs, reap_seconds = _load(job_files, assignments), _reap_seconds(reap_every)
    for job in jobs:
        check_inputs(job)
        check_installed(job)
    from gpuflow.deployments.serving import serve_jobs

    serve_jobs(jobs, port, reap_seconds, tell)


def deploy(
    job_files: JobFiles,
    pool: Annotated[str, typer.Option(help="The work pool.")],
    assignments: SetOption = None,
    image: Annotated[
        str | None, typer.Option(help="For a pool of containers: an image that has gpuflow.")
    ] = None,
    job_variables: Annotated[
        list[str] | None,
        typer.Option("--job-variable", metavar="NAME=VALUE", help="The pool's. May be repeated."),
    ] = None,
    reap_every: ReapEvery = "5m",
) -> None:
    """Deploy jobs, with their code, to a Prefect work pool."""
    from gpuflow.cli.live import showing_progress
    from gpuflow.data.checks import check_code

    jobs, reap_seconds = _load(job_files, assignments), _reap_seconds(reap_every)
    variables = with_overrides({}, parse_assignments(job_variables or [], "--job-variable"))
    for job in jobs:
        check_code(job)
    from gpuflow.deployments.pools import deploy_jobs
    from gpuflow.deployments.serving import describe_deployment

    with showing_progress():
        deploy_jobs(jobs, pool, variables | ({"image": image} if image else {}), reap_seconds)
    for job in jobs:
        print(describe_deployment(job))


def _load(files: list[Path], assignments: list[str] | None) -> list[Job]:
    from gpuflow.infra.targets.preflight import check_targets

    overrides = parse_assignments(assignments or [])
    jobs, named = [Job.load(file, overrides) for file in files], dict[str, Path]()
    for file, job in zip(files, jobs, strict=True):
        check_targets(job)
        if job.name in named:
            raise BadInput(f"{named[job.name]} and {file} are both named {job.name}. Rename one.")
        named[job.name] = file
    return jobs


def _reap_seconds(text: str) -> float:
    if (seconds := seconds_of(text, "--reap-every")) < _SHORTEST_REAP_SECONDS:
        raise BadInput(f"--reap-every: should be at least {_SHORTEST_REAP_SECONDS}s")
    return seconds
