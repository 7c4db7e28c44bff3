"""Implements `gpuflow init` and `plan`."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuflow.cli.terminal import JsonOption, SetOption, console, print_json, printable
from gpuflow.core.errors import BadInput
from gpuflow.core.job.document import parse_assignments
from gpuflow.core.job.problems import suggestion
from gpuflow.core.job.schema import Job
from gpuflow.core.units import count, dollars, duration

if TYPE_CHECKING:
    from gpuflow.infra.targets.base import TargetPlan


def plan(
    job_file: Annotated[Path, typer.Argument(metavar="JOB", help="A YAML or JSON job.")],
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what a run would create and cost. Needs no credentials and no network."""
    from gpuflow.infra.targets.plan import plan_for

    planned = plan_for(Job.load(job_file, parse_assignments(assignments or [])))
    if as_json:
        first, *fallbacks = map(asdict, planned.targets)
        limits = {"max_cost": planned.max_cost, "max_duration": planned.max_duration}
        print_json({**first, **limits, "fallbacks": fallbacks})
        return
    for index, target in enumerate(planned.targets):
        _print_target(target, "Fallback" if index else "Target")
    within = f", within {duration(planned.max_duration)}" if planned.max_duration else ""
    print(f"The most that the run can cost: {dollars(planned.max_cost)}{within}")


def _print_target(target: TargetPlan, title: str) -> None:
    from gpuflow.cli.report import table

    zones = f", in {', else '.join(target.zones)}" if target.zones else ""
    print(f"{title}: {target.target}, {count(target.nodes, 'node')}{zones}\n")
    if target.groups:
        header = "group", "machine", "nodes", "GPUs each", "disk GB", "an hour"
        rows = (
            (
                *(group.name, group.machine + (" (spot)" if group.spot else ""), group.nodes),
                *("?" if group.gpus is None else group.gpus, group.disk_gb),
                dollars(group.hourly_cost) if group.hourly_cost else "?",
            )
            for group in target.groups
        )
        console(sys.stdout).print(table(header, rows, 2), "")
    if target.resources:
        resources = ((each["name"], each["type"]) for each in target.resources)
        console(sys.stdout).print(table(["resource", "type"], resources, 2), "")
    if target.request:
        print(f"Request: {json.dumps(target.request, indent=1)}\n")
    if target.script:
        print(*map(printable, target.script.splitlines()), "", sep="\n")
    if target.hourly_cost != 0:
        print(f"An hour costs: {dollars(target.hourly_cost)}")
    if target.deadline:
        print(f"Deadline: {target.deadline}")
    print(*map(printable, target.notes), "", sep="\n")


def init(
    kind: Annotated[str, typer.Argument(metavar="KIND", help="The target's kind.")] = "local",
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write.")] = Path(
        "job.yaml"
    ),
) -> None:
    """Write a commented job file."""
    templates = files("gpuflow.cli") / "templates"
    targets = {
        file.name.removeprefix("target-").removesuffix(".yaml"): file
        for file in templates.iterdir()
        if file.name.startswith("target-")
    }
    if kind not in targets:
        known = sorted(targets)
        raise BadInput(
            f"KIND should be one of {', '.join(known)}, not {kind}.{suggestion(kind, known)}"
        )
    text = (templates / "job.yaml").read_text().replace("# TARGET\n", targets[kind].read_text())
    try:
        with output.open("x") as file:
            file.write(text)
    except FileExistsError:
        raise BadInput(f"{output} exists already. Name another file with --output.") from None
    except OSError as error:
        raise BadInput(f"{output} cannot be written: {error.strerror}") from None
    print(f"Wrote {output}. Edit it, then: gpuflow run {output}")
