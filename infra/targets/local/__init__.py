"""The `local` target: nodes are folders and processes on this machine."""

from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store
from gpuflow.infra.targets.base import Backend, Owner, Target


class LocalBackend(Backend):
    def open(self, cluster: ClusterRecord, store: Store, owner: Owner) -> Target:
        from gpuflow.infra.targets.local.target import LocalMachine

        return LocalMachine(cluster, store, owner)
