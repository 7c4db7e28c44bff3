"""`gpuflow exec`."""

from __future__ import annotations

import asyncio
from typing import Annotated

import typer

from gpuflow.cli.terminal import RunId, StoreOption, printable, tell
from gpuflow.core.run.record import load_record
from gpuflow.core.store import open_store
from gpuflow.core.units import seconds_of


def execute(
    run_id: RunId,
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="What to run.")],
    timeout: Annotated[str, typer.Option("--timeout", help="When to give up.")] = "10m",
    store: StoreOption = None,
) -> None:
    """Run a command on all of a live or kept run's nodes."""
    from gpuflow.infra.lifecycle.execute import execute_on_nodes

    opened, seconds = open_store(store), seconds_of(timeout, "--timeout")
    outcomes = asyncio.run(execute_on_nodes(opened, load_record(opened, run_id), command, seconds))
    for name, outcome in outcomes.items():
        for line in outcome.stdout.splitlines():
            print(printable(f"[{name}] {line}"), flush=True)
        for line in outcome.stderr.splitlines():
            tell(f"[{name}] {line}")
        if outcome.code:
            tell(f"[{name}] exit {outcome.code}")
    if any(outcome.code for outcome in outcomes.values()):
        raise typer.Exit(1)
