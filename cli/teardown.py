"""`gpuflow down` and `gpuflow reap`. Neither needs Prefect."""

from __future__ import annotations

from typing import Annotated

import typer

from gpuflow.cli.options import RunId, StoreOption
from gpuflow.cli.terminal import tell
from gpuflow.core.errors import GpuflowError, MayBeRunning
from gpuflow.core.run.record import load_record
from gpuflow.core.store import open_store


def down(
    run_id: RunId,
    store: StoreOption = None,
    forget: Annotated[
        bool, typer.Option("--forget", help="Give up on hosts of yours that are gone for good.")
    ] = False,
) -> None:
    """End a run now, and remove all that it has created. Its checkpoints stay."""
    from gpuflow.cli.live import showing_progress
    from gpuflow.infra.lifecycle import teardown as ending

    opened = open_store(store)
    if ending.needs_ending(load_record(opened, run_id)):
        with showing_progress():
            ending.down(opened, run_id, forget)
    print(f"{run_id} is {load_record(opened, run_id).status}, and is torn down")


def reap(store: StoreOption = None) -> None:
    """End every run whose owner is gone."""
    from gpuflow.cli.live import showing_progress
    from gpuflow.infra.lifecycle import teardown as ending

    opened = open_store(store)
    try:
        with showing_progress():
            reaped = list(ending.reap(opened))
    except (GpuflowError, OSError) as error:
        raise MayBeRunning(
            f"The store's runs cannot be listed, so none was ended: {error}"
        ) from None
    for each in reaped:
        if each.error:
            tell(f"Error: {each.run_id}: {each.error}")
        else:
            print(f"Ended {each.run_id}")
    if not reaped:
        print(f"There are no abandoned runs in {opened.location}")
    if any(each.error for each in reaped):
        raise typer.Exit(MayBeRunning.exit_code)
