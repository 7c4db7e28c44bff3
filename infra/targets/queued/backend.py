"""What the backends of all such schedulers share."""

from __future__ import annotations

from typing import Any

from gpuflow.core.job.schema import Job
from gpuflow.infra.targets.base import Backend, Unsupported, require_data_source
from gpuflow.infra.targets.cloud.backend import refused_at


class QueuedBackend(Backend):
    def check(self, path: str, job: Job, config: Any) -> None:
        with refused_at(path):
            require_data_source(job)

    def check_warm(self, config: Any) -> None:
        raise Unsupported(f"{config.kind} takes a job's nodes back with the job")
