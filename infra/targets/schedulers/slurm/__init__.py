"""Implements the `slurm` target: a batch job whose nodes share a folder with the login node."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gpuflow.core.errors import BadInput
from gpuflow.core.job.queued import SlurmTarget
from gpuflow.core.job.schema import Job
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store
from gpuflow.core.units import duration
from gpuflow.infra.targets.base import Owner, Target, TargetPlan
from gpuflow.infra.targets.checks import CheckResult
from gpuflow.infra.targets.schedulers.driver import SchedulerBackend
from gpuflow.infra.targets.schedulers.job import ScheduledJob
from gpuflow.infra.targets.schedulers.slurm.script import planned


class SlurmBackend(SchedulerBackend):
    def open(self, cluster: ClusterRecord, store: Store, owner: Owner) -> Target:
        from gpuflow.infra.targets.schedulers.slurm.driver import SlurmDriver

        return ScheduledJob(cluster, store, owner, SlurmDriver(cluster, store, owner))

    def check(self, path: str, job: Job, config: SlurmTarget) -> None:
        super().check(path, job, config)
        if job.environment.image:
            raise BadInput(
                f"{path}: on Slurm, gpuflow starts no container. Remove environment.image, or "
                "start yours in train.command, as with `apptainer exec --nv`."
            )

    def check_access(
        self, job: Job, config: SlurmTarget, is_thorough: bool
    ) -> Iterator[CheckResult]:
        from gpuflow.infra.targets.schedulers.slurm.preflight import results

        return iter(results(job, config))

    def check_detaching(self, job: Job, config: SlurmTarget, store: Store, seconds: float) -> None:
        """Allow any run to detach, since its job uses only the shared folder."""

    def store_terms(self, job: Job, config: SlurmTarget) -> str:
        return (
            "The job reads and writes the store, or a copy of the run's part, in a shared folder."
        )

    def plan(self, job: Job, config: SlurmTarget, seconds: float) -> TargetPlan:
        end = f"for {duration(seconds)} in all" if seconds < math.inf else "until it is complete"
        return TargetPlan(
            config.kind,
            config.nodes,
            script=planned(job, config, seconds),
            deadline=f"At each time limit the job is queued again, {end}",
            notes=["Nothing is rented.", *(["No GPU is asked for."] if not config.gpus else [])],
        )
