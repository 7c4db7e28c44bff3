"""Implements `gpuflow workspace`."""

from __future__ import annotations

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from gpuflow.cli.terminal import JsonOption, console, print_json, tell
from gpuflow.core.errors import BadInput
from gpuflow.core.job.workspace import Workspace

app = typer.Typer(
    help="A Databricks workspace, with a volume for gpuflow.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
_File = Annotated[Path, typer.Argument(metavar="FILE", help="The workspace, in YAML or JSON.")]
_LASTING = (
    "No run or reaper deletes it. Its buckets bill for what they hold, and its network for a NAT "
    "gateway{}. A metastore is made only if the region has none, and is never deleted."
)


@app.command()
def plan(file: _File, as_json: JsonOption = False) -> None:
    """Show what would be created. Needs no credentials and no network."""
    from gpuflow.cli.report import table
    from gpuflow.infra.pulumi.resources import shown
    from gpuflow.infra.workspace.program import Program

    workspace = Workspace.load(file)
    resources = Program(workspace, {"aws account": "<aws account>"}).resources
    if as_json:
        print_json({"resources": list(map(shown, resources))})
        return
    print(f"Workspace: {workspace.name}, on {workspace.cloud} in {workspace.region}\n")
    rows = ((each.name, each.type) for each in resources if not each.is_function)
    console(sys.stdout).print(table(["resource", "type"], rows, 2), "")
    print(_LASTING.format(", about $35 a month even when idle" if workspace.cloud == "aws" else ""))


@app.command()
def create(file: _File, as_json: JsonOption = False) -> None:
    """Create whatever of it is missing, and print the target for a job."""
    from gpuflow.cli.live import showing_progress
    from gpuflow.infra.workspace.lifecycle import WorkspaceStack

    stack = WorkspaceStack(workspace := Workspace.load(file))
    tell(f"Creating what {workspace.name} lacks. A new workspace takes some minutes.")
    _ask_twice_to_stop()
    with showing_progress():
        target = stack.create()
    if as_json:
        print_json({"target": target})
        return
    tell(f"It is ready. Sign in with `databricks auth login --host {target['host']}`, and use:")
    print("target:", *(f"  {name}: {value}" for name, value in target.items()), sep="\n")


@app.command()
def delete(
    file: _File, yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False
) -> None:
    """Delete the workspace, with its buckets and all that they hold."""
    from gpuflow.cli.live import showing_progress
    from gpuflow.infra.workspace.lifecycle import WorkspaceStack

    stack = WorkspaceStack(workspace := Workspace.load(file))
    if not stack.exists():
        print(f"The store has no workspace {workspace.name}, so nothing was deleted")
        return
    if not yes:
        tell(f"This deletes {workspace.name}, with its notebooks, jobs, volume and buckets.")
        tell("Type its name to go on:")
        if sys.stdin.readline().strip() != workspace.name:
            raise BadInput("That is not its name, so nothing was deleted. A script can give --yes.")
    _ask_twice_to_stop()
    with showing_progress():
        stack.delete()
    print(f"{workspace.name} is deleted")


def _ask_twice_to_stop() -> None:
    def warn(*_: object) -> None:
        tell("Stopping now may leave a resource unrecorded. To do so, press Ctrl-C again.")
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, warn)
