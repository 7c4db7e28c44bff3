"""Checks, prices and plans a job on a managed platform, from what its folder supplies."""

from __future__ import annotations

from typing import Any

from gpuflow.core.errors import BadInput
from gpuflow.core.job.managed import ManagedTarget
from gpuflow.core.job.schema import Job
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store
from gpuflow.infra.targets.access import cannot_detach
from gpuflow.infra.targets.base import Owner, Target, TargetPlan, Unsupported, refused_at
from gpuflow.infra.targets.billing.backend import RentedBackend, planned_state
from gpuflow.infra.targets.billing.catalog import require_gpus_on_all_or_none
from gpuflow.infra.targets.schedulers.driver import SchedulerBackend
from gpuflow.infra.targets.schedulers.job import ScheduledJob
from gpuflow.infra.targets.schedulers.managed.contract import Platform, Submission
from gpuflow.infra.targets.schedulers.managed.driver import PlatformDriver


class PlatformBackend(RentedBackend, SchedulerBackend):
    vendor: Platform[Any]
    has_no_shell = True

    def open(self, cluster: ClusterRecord, store: Store, owner: Owner) -> Target:
        return ScheduledJob(
            cluster, store, owner, PlatformDriver(cluster, store, owner, self.vendor)
        )

    def check(self, path: str, job: Job, config: ManagedTarget) -> None:
        super().check(path, job, config)
        with refused_at(path):
            self.vendor.check(job, config)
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

    def store_terms(self, job: Job, config: Any) -> str:
        return "The job reads and writes the store, or a copy of the run's part, as a mount."

    def hourly_cost(self, config: ManagedTarget) -> float | None:
        return self.vendor.hourly_cost(config)

    def plan(self, job: Job, config: ManagedTarget, seconds: float) -> TargetPlan:
        mount = self.vendor.mount(config.model_dump(), job.store or "", "store")[1]
        state = planned_state(config, seconds)
        state.secret = "<secret>" if job.environment.secrets else None
        submission = Submission(job, "store", "run", state, 1, mount)
        resources = self.vendor.program(config, submission)
        return self._plan(
            config, seconds, resources, request=self.vendor.request(config, submission)
        )
