"""Implements `gpuflow init` and `plan`."""

from __future__ import annotations

import json
import re
import sys
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuflow.cli.terminal import JsonOption, SetOption, console, print_json, printable
from gpuflow.core.errors import BadInput, GpuflowError, TryAgain
from gpuflow.core.job.document import parse_assignments
from gpuflow.core.job.problems import suggestion
from gpuflow.core.job.schema import Job, uses_transformers
from gpuflow.core.progress import note
from gpuflow.core.units import count, dollars, duration, size

if TYPE_CHECKING:
    from gpuflow.infra.targets.base import TargetPlan


def plan(
    job_file: Annotated[Path, typer.Argument(metavar="JOB", help="A YAML or JSON job.")],
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what a run would create and cost. It asks a cloud only for zones and listings."""
    from gpuflow.infra.targets.plan import plan_for

    planned = plan_for(Job.load(job_file, parse_assignments(assignments or [])), _fitted)
    if as_json:
        first, *fallbacks = map(asdict, planned.targets)
        limits = {"max_cost": planned.max_cost, "max_duration": planned.max_duration}
        print_json({**first, **limits, "fallbacks": fallbacks})
        return
    said: set[str] = set()
    for index, target in enumerate(planned.targets):
        _print_target(target, "Fallback" if index else "Target", said)
    within = f", within {duration(planned.max_duration)}" if planned.max_duration else ""
    print(f"The most that the run can cost: {dollars(planned.max_cost)}{within}")


def _fitted(job: Job) -> Job:
    return _fitted_to_inputs(job) if job.inputs else _fitted_to_model(job)


def _fitted_to_inputs(job: Job) -> Job:
    from gpuflow.data.pinning import pin_input
    from gpuflow.infra.targets.disk import with_disks_for

    try:
        inputs = [pin_input(name, given, None, None).input for name, given in job.inputs.items()]
    except GpuflowError as error:
        note(f"The disk is sized when it runs, as it cannot be now: {error}")
        return job
    for each in inputs:
        note(f"{each.field}: {count(each.files, 'file')} ({size(each.size)})")
    return with_disks_for(job, inputs)


def _fitted_to_model(job: Job) -> Job:
    if not uses_transformers(job):
        return job
    from gpuflow.data.hf_models import find_base_model
    from gpuflow.infra.targets.disk import with_disks_for
    from gpuflow.infra.targets.gpu_memory import with_room_for

    try:
        base = find_base_model(job)
    except TryAgain as error:
        note(f"The GPU memory is estimated when it runs, as it cannot be now: {error}")
        return job
    job = with_room_for(job, base.size, base.max_length(job))
    return with_disks_for(job, [], parameters=base.parameters)


def _print_target(target: TargetPlan, title: str, said: set[str]) -> None:
    """Print a target's part of the bill. Lines in `said` hold for it too, and are left out."""
    from gpuflow.cli.report import table

    def say_once(*lines: str) -> None:
        for line in filter(lambda each: each not in said, lines):
            said.add(line)
            print(printable(line))

    if target.bucket:
        terms = "It is private and encrypted, is made on first use, and costs nothing while empty."
        say_once(f"Staging bucket: {target.bucket}. {terms}\n")
    zones = f", in {', else '.join(target.zones)}" if target.zones else ""
    print(f"{title}: {target.target}, {count(target.nodes, 'node')}{zones}\n")
    if target.groups:
        header = "group", "machine", "image", "nodes", "GPUs each", "disk GB", "an hour"
        rows = (
            (
                *(group.name, group.machine + (" (spot)" if group.spot else "")),
                *(group.image or "the platform's", group.nodes),
                *("?" if group.gpus is None else group.gpus, group.volume_gb or group.disk_gb),
                dollars(group.hourly_cost) if group.hourly_cost else "?",
            )
            for group in target.groups
        )
        console(sys.stdout).print(table(header, rows, 3), "")
    if target.request:
        print(f"Request: {json.dumps(target.request, indent=1)}\n")
    if target.script:
        print(*map(printable, target.script.splitlines()), "", sep="\n")
    if target.hourly_cost != 0:
        print(f"An hour costs: {dollars(target.hourly_cost)}")
    if target.deadline:
        say_once(f"Deadline: {target.deadline}")
    if kinds := dict.fromkeys(each["type"].rpartition(":")[2] for each in target.resources[1:]):
        say_once(f"It creates and removes: {', '.join(kinds)}.")
    say_once(*target.notes)
    print()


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
    blanks = re.findall(r"(?m)^ *(\w+): +# required", text)
    first = f"Fill in {' and '.join(blanks)}" if blanks else "Point data.source at your data"
    print(f"Wrote {output}. {first}, then: gpuflow run {output}")
