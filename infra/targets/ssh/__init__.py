"""The `ssh` target: hosts that the user owns."""

from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store
from gpuflow.infra.targets.base import Backend, Owner, Target


class SshBackend(Backend):
    def open(self, cluster: ClusterRecord, store: Store, owner: Owner) -> Target:
        from gpuflow.infra.targets.ssh.target import SshHosts

        return SshHosts(cluster, store, owner)
