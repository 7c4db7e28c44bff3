"""Checks the login, and has Slurm judge the batch script. It submits nothing."""

from __future__ import annotations

import asyncio
from contextlib import closing
from dataclasses import replace

from gpuflow.core.errors import GpuflowError, NoCapacity
from gpuflow.core.job.queued import SlurmTarget
from gpuflow.core.job.schema import Job
from gpuflow.core.run.budget import longest_seconds
from gpuflow.infra.targets.checks import CheckResult, failure, unchecked
from gpuflow.infra.targets.schedulers.slurm.login import Login
from gpuflow.infra.targets.schedulers.slurm.script import planned


def results(job: Job, config: SlurmTarget) -> list[CheckResult]:
    return asyncio.run(_results(job, config))


async def _results(job: Job, config: SlurmTarget) -> list[CheckResult]:
    found, name, script = [], "login", planned(job, config, longest_seconds(job)).encode()
    with closing(Login(config.model_dump(), "check")) as login:
        try:
            found.append(CheckResult(name, "ok", f"You are {await login.who()}"))
            name = "batch script"
            said = await login.ask("sbatch", "--test-only", stdin=script)
            found.append(CheckResult(name, "ok", said.strip().removeprefix("sbatch: ")))
        except GpuflowError as error:
            found.append(replace(failure(name, error), is_capacity=isinstance(error, NoCapacity)))
            found += unchecked(name, "batch script") if name == "login" else ()
    return found
