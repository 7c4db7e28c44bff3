"""Implements `gpuflow runs`, `show`, `logs` and `exec`."""

from __future__ import annotations

import asyncio
import time
from typing import Annotated

import typer

from gpuflow.cli.terminal import JsonOption, RunId, StoreOption, print_json, printable, tell
from gpuflow.core.progress import listening
from gpuflow.core.run.cluster import cluster_of
from gpuflow.core.run.lease import has_live_owner, is_being_worked_on
from gpuflow.core.run.log import LineWriter, LogReader
from gpuflow.core.run.record import RunRecord, find_record, load_record, run_ids
from gpuflow.core.store import Store, open_existing_store, open_store
from gpuflow.core.units import seconds_of
from gpuflow.training.formats.files import FormatError, NewerFormatError


def runs(store: StoreOption = None, as_json: JsonOption = False) -> None:
    """List past and present runs, newest first."""
    from gpuflow.cli.report import print_runs

    opened = open_existing_store(store)
    records: list[RunRecord] = []
    for run_id in run_ids(opened):
        try:
            records += filter(None, [find_record(opened, run_id)])
        except (FormatError, NewerFormatError) as error:
            tell(f"Warning: {error}")
    records.sort(key=lambda record: record.started_at, reverse=True)
    if as_json:
        print_json({"runs": [record.result().model_dump(mode="json") for record in records]})
    elif records:
        print_runs((record, _status(opened, record)) for record in records)
    else:
        print(f"There are no runs in {opened.location}")


def show(run_id: RunId, store: StoreOption = None, as_json: JsonOption = False) -> None:
    """Show a run's status, nodes, scores and model."""
    from gpuflow.cli.report import print_result

    opened = open_store(store)
    record = load_record(opened, run_id)
    if as_json:
        print_json(record.result().model_dump(mode="json"))
        return
    print_result(record.result(), _status(opened, record))
    if record.error:
        print(f"\n{printable(record.error)}")


def logs(
    run_id: RunId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Print on until it ends.")] = False,
    store: StoreOption = None,
) -> None:
    """Print a run's log."""
    opened = open_store(store)
    load_record(opened, run_id)
    reader = LogReader(opened, run_id)
    while True:
        # Asked first, because an owner stores its last lines before it lets go.
        more_to_come = follow and is_being_worked_on(opened, run_id)
        for text in reader.new_text():
            print(printable(text), end="", flush=True)
        if not more_to_come:
            break
        time.sleep(opened.poll_seconds)
    if load_record(opened, run_id).detached and not is_being_worked_on(opened, run_id):
        _print_detached(opened, run_id, follow)


def _print_detached(store: Store, run_id: str, follow: bool) -> None:
    if (
        cluster := cluster_of(store, load_record(store, run_id))
    ) is None or cluster.attempt is None:
        return
    from gpuflow.infra.attempts.printer import StoredEvents
    from gpuflow.infra.targets.base import NO_OWNER
    from gpuflow.infra.targets.registry import backend_of

    volume = backend_of(cluster.kind).open(cluster, store, NO_OWNER).volume
    events = StoredEvents(volume, run_id, cluster.attempt)
    with listening(LineWriter(lambda line: print(printable(line), flush=True))):
        while events.print_new() and follow:
            time.sleep(volume.poll_seconds)


def _status(store: Store, record: RunRecord) -> str:
    if record.status != "running" and record.torn_down:
        return record.status
    if not has_live_owner(store, record.run_id):
        if record.status == "running" and record.detached:
            return "running, detached: attach to it"
        return f"{record.status}, abandoned: resume or reap it"
    return record.status if record.status == "running" else f"{record.status}, nodes still up"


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
