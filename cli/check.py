"""Implements `gpuflow check`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuflow.cli.terminal import JsonOption, SetOption, print_json, printable, silence_prefect
from gpuflow.core.errors import BadInput
from gpuflow.core.job.document import parse_assignments
from gpuflow.core.job.schema import Job
from gpuflow.core.store import open_store, require_writable

if TYPE_CHECKING:
    from gpuflow.infra.targets.checks import CheckResult


def check(
    job_file: Annotated[
        Path | None, typer.Argument(metavar="[JOB]", help="Default: only this machine.")
    ] = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check tools, credentials, permissions, quota and the store. Creates nothing that bills."""
    if assignments and not job_file:
        raise BadInput("--set needs a JOB")
    job = Job.load(job_file, parse_assignments(assignments or [])) if job_file else None
    silence_prefect()
    results = []
    for each in _results(job):
        results.append({"name": each.name, "status": each.status, "text": each.text})
        if not as_json:
            line = f"{each.status:8}{each.name}: {each.text}".replace("\n", "\n" + " " * 10)
            print(printable(line), flush=True)
    is_ok = all(each["status"] != "failed" for each in results)
    if as_json:
        print_json({"ok": is_ok, "checks": results})
    raise typer.Exit(0 if is_ok else BadInput.exit_code)


def _results(job: Job | None) -> Iterator[CheckResult]:
    from gpuflow.infra.targets.checks import checked
    from gpuflow.infra.targets.offers import with_machines
    from gpuflow.infra.targets.preflight import installed_targets, target_results

    yield checked("prefect", _prefect)
    yield checked("store", lambda: _store(job.store if job else None))
    if job is None:
        kinds = ", ".join(installed_targets())
        yield checked("targets", lambda: f"{kinds}. Name a JOB to check its target's account")
        return
    yield (own := checked("job", lambda: _job(job)))
    chosen = job if own.has_failed else with_machines(job)
    for path, config in () if own.has_failed else chosen.targets().items():
        for each in target_results(chosen, config, is_thorough=True):
            yield replace(each, name=f"{path} {each.name}")


def _prefect() -> str:
    from gpuflow.flows.api import existing_api

    return f"{version('prefect')}, with {existing_api() or 'a temporary server for each run'}"


def _store(location: str | None) -> str:
    require_writable(store := open_store(location))
    return f"{store.location} can be written to"


def _job(job: Job) -> str:
    from gpuflow.data.checks import check_inputs
    from gpuflow.infra.targets.preflight import check_targets

    check_inputs(job)
    check_targets(job)
    return f"{job.name} is valid, and its files are there"
