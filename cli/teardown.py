"""Implements `gpuflow down` and `gpuflow reap`. Neither needs Prefect."""

from __future__ import annotations

from typing import Annotated

import typer

from gpuflow.cli.terminal import StoreOption, tell
from gpuflow.core.errors import BadInput, MayBeRunning, describe
from gpuflow.core.run.record import find_record
from gpuflow.core.run.run import Run
from gpuflow.core.store import open_store, require_store


def down(
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="A run's id, or a cluster's.")],
    store: StoreOption = None,
    forget: Annotated[
        bool, typer.Option("--forget", help="Give up on hosts of yours that are gone for good.")
    ] = False,
) -> None:
    """End a run or a cluster now, and remove all that it has created. Its checkpoints stay."""
    from gpuflow.cli.live import showing_progress
    from gpuflow.infra.lifecycle import reaper

    opened = open_store(store)
    with showing_progress():
        reaper.down(opened, run_id, forget, on_end=_log_to_mlflow)
    record = find_record(opened, run_id)
    print(f"{run_id} is {f'{record.status}, and is ' if record else ''}torn down")


def reap(store: StoreOption = None) -> None:
    """End or finish every run whose owner is gone, unless it is detached and alive."""
    from gpuflow.cli.live import showing_progress
    from gpuflow.infra.lifecycle import reaper

    opened, reaped = open_store(store), []
    try:
        require_store(opened)
        with showing_progress():
            for each in reaper.reap(opened, on_end=_log_to_mlflow):
                reaped.append(each)
                if each.error:
                    tell(f"Error: {each.run_id}: {each.error}")
                else:
                    print(f"Ended {each.run_id}")
    except BadInput:
        raise
    except Exception as error:
        raise MayBeRunning(
            f"The store cannot be listed, so runs may be left: {describe(error)}"
        ) from None
    if not reaped:
        print(f"There are no abandoned runs in {opened.location}")
    if any(each.error for each in reaped):
        raise typer.Exit(MayBeRunning.exit_code)


def _log_to_mlflow(run: Run) -> None:
    from gpuflow.infra.tracking.export import log_to_mlflow
    from gpuflow.tasks.secrets import tracking_uri

    log_to_mlflow(run, tracking_uri)
