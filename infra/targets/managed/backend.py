"""Checks, prices and plans a job on a managed platform, from what its folder supplies."""

from __future__ import annotations

from typing import Any

from gpuflow.core.errors import BadInput
from gpuflow.core.job.managed import ManagedTarget
from gpuflow.core.job.schema import Job
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store
from gpuflow.infra.targets.access import cannot_detach
from gpuflow.infra.targets.base import Owner, Target, TargetPlan, Unsupported, require_data_source
from gpuflow.infra.targets.cloud.backend import (
    RentedBackend,
    refused_at,
    require_gpus_on_all_or_none,
)
from gpuflow.infra.targets.managed.contract import Platform, Submission


class PlatformBackend(RentedBackend):
    vendor: Platform[Any]
    has_no_shell = True

    def open(self, cluster: ClusterRecord, store: Store, owner: Owner) -> Target:
        from gpuflow.infra.targets.managed.target import ManagedJob

        return ManagedJob(cluster, store, owner, self.vendor)

    def check(self, path: str, job: Job, config: ManagedTarget) -> None:
        with refused_at(path):
            self.vendor.check(job, config)
            require_data_source(job)
            if job.limits.max_cost and self.hourly_cost(config) is None:
                raise Unsupported(
                    "limits.max_cost cannot be kept, as the price is not known. Set price here, "
                    "in US dollars an hour for one machine with the platform's fee."
                )
            require_gpus_on_all_or_none(self.vendor.replicas(config).values())

    def check_detaching(self, job: Job, config: Any, store: Store, seconds: float) -> None:
        if self.plan(job, config, seconds).resources:
            problem = "The cluster that it makes would bill on after its job. Use a job cluster."
            raise BadInput(cannot_detach(problem))

    def check_warm(self, config: Any) -> None:
        raise Unsupported(f"{config.kind} ends a job's machines with the job")

    def store_terms(self, job: Job) -> str:
        return "The job reads and writes the store, or a copy of the run's part, as a mount."

    def hourly_cost(self, config: ManagedTarget) -> float | None:
        return self.vendor.hourly_cost(config)

    def plan(self, job: Job, config: ManagedTarget, seconds: float) -> TargetPlan:
        mount = self.vendor.mount(config.model_dump(), job.store or "", "store")[1]
        state = self._planned_state(config, seconds)
        pad = "<pad>" if job.environment.secrets else ""
        submission = Submission(job, "store", "run", state, 1, mount, pad)
        resources = self.vendor.program(config, submission)
        return self._plan(
            config, seconds, resources, request=self.vendor.request(config, submission)
        )
