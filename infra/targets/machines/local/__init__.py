"""Implements the `local` target, whose nodes are folders and processes on this machine."""

from typing import Any

from gpuflow.core.job.schema import Job
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store, is_bucket
from gpuflow.infra.targets.base import Backend, Owner, Target


class LocalBackend(Backend):
    def open(self, cluster: ClusterRecord, store: Store, owner: Owner) -> Target:
        from gpuflow.infra.targets.machines.local.target import LocalMachine

        return LocalMachine(cluster, store, owner)

    def check_detaching(self, job: Job, config: Any, store: Store, seconds: float) -> None:
        if not store.is_folder:
            super().check_detaching(job, config, store, seconds)

    def store_terms(self, job: Job, config: Any) -> str:
        return (
            super().store_terms(job, config) if is_bucket(job.store) else "The nodes see the store."
        )
