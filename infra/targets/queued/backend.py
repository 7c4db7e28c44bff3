"""What the backends of all such schedulers share."""

from __future__ import annotations

from typing import Any

from gpuflow.core.errors import BadInput
from gpuflow.core.job.schema import Job, runs_own_program
from gpuflow.infra.targets.base import Backend, Unsupported


class QueuedBackend(Backend):
    def check(self, path: str, job: Job, config: Any) -> None:
        if job.data.on_nodes and not runs_own_program(job):
            raise BadInput(
                f"{path}: here the built-in trainer needs data.source, in place of data.on_nodes"
            )

    def check_warm(self, config: Any) -> None:
        raise Unsupported(f"{config.kind} takes a job's nodes back with the job")
