"""`gpuflow run` and `gpuflow resume`."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from gpuflow.cli import terminal
from gpuflow.core.errors import GpuflowError, MayBeRunning, Rejected
from gpuflow.core.job.document import parse_assignments
from gpuflow.core.job.rehearsal import rehearsal_job
from gpuflow.core.job.schema import Job, job_from, with_new_limits
from gpuflow.core.progress import RunBegan, Update, listening
from gpuflow.core.run.record import load_record, require_resumable
from gpuflow.core.store import open_store
from gpuflow.core.units import seconds_of

DIGITS_JOB = {
    "name": "digits",
    "target": {"nodes": 2},
    "data": {"source": "sklearn:digits"},
    "train": {"epochs": 20, "batch_size": 32, "lr_schedule": "cosine"},
}


def run(
    job_file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[JOB]", help="A YAML or JSON job. Default: the built-in digits job."
        ),
    ] = None,
    assignments: terminal.SetOption = None,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Run a few steps on this machine instead.")
    ] = False,
    keep: Annotated[
        str | None,
        typer.Option("--keep", metavar="DURATION", help="After a failure, hold the nodes so long."),
    ] = None,
    skip_unchanged: Annotated[
        bool,
        typer.Option("--skip-unchanged", help="Skip, as on a schedule, if nothing is new."),
    ] = False,
    as_json: terminal.JsonOption = False,
) -> None:
    """Run a job, from provisioning to teardown."""
    from gpuflow.data.checks import check_inputs
    from gpuflow.infra.targets.preflight import check_installed, check_targets

    overrides = parse_assignments(assignments or [])
    job = Job.load(job_file, overrides) if job_file else job_from(DIGITS_JOB, overrides)
    check_inputs(rehearsal_job(job) if rehearse else job)
    check_targets(job)
    if not rehearse:
        check_installed(job)
    if keep is not None:
        seconds_of(keep, "--keep")

    def start() -> None:
        from gpuflow.flows import train

        train(job, rehearse=rehearse, keep=keep, skip_unchanged=skip_unchanged)

    _carry_out(start, as_json, job.store)


def resume(
    run_id: terminal.RunId,
    assignments: terminal.SetOption = None,
    store: terminal.StoreOption = None,
    as_json: terminal.JsonOption = False,
) -> None:
    """Continue a run from its last checkpoint. Only its limits can be changed."""
    opened, overrides = open_store(store), parse_assignments(assignments or [])
    require_resumable(record := load_record(opened, run_id))
    with_new_limits(job_from(record.job), overrides)

    def start() -> None:
        from gpuflow.flows import training

        training.resume(run_id, opened.location, overrides)

    _carry_out(start, as_json, store and opened.location)


def _carry_out(start: Callable[[], None], as_json: bool, store: str | None) -> None:
    from gpuflow.cli.live import showing_progress
    from gpuflow.cli.report import print_result

    terminal.silence_prefect()
    began, error = list[RunBegan](), None

    # A signal ends the flow with no result, but the record has the outcome all the same.
    def catch_run(update: Update) -> None:
        if isinstance(update, RunBegan):
            began.append(update)

    try:
        with showing_progress(), listening(catch_run):
            from gpuflow.flows.api import start_api_early

            start_api_early()
            start()
    except BaseException as caught:
        error = caught if isinstance(caught, Exception) else GpuflowError("Interrupted")
    if not began:
        assert error is not None
        raise error
    result = began[0].result()
    if as_json:
        terminal.print_json(result.model_dump(mode="json"))
    else:
        print_result(result)
    if result.status in ("completed", "skipped", "rejected") and result.torn_down:
        raise typer.Exit(Rejected.exit_code if result.status == "rejected" else 0)
    assert error is not None
    if result.error and isinstance(error, MayBeRunning):
        terminal.tell(f"Error: {result.error}")
    code = terminal.fail(error)
    if result.status in ("failed", "cancelled") and not result.rehearsal:
        where = f" --store {shlex.quote(store)}" if store else ""
        terminal.tell(f"To continue it: gpuflow resume {result.run_id}{where}")
    raise typer.Exit(code)
