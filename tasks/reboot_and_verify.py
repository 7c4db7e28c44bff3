"""Reboots the nodes that need it, and proves that all of them can train."""

from gpuflow.core.progress import note
from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.setup.install import reboot_nodes
from gpuflow.infra.setup.verify import verify
from gpuflow.infra.targets.managed.stages import await_checks
from gpuflow.tasks.stage import UNDERWAY, stage


@stage("reboot_and_verify", managed=await_checks)
def reboot_and_verify(cluster: Cluster) -> None:
    if cluster.is_underway:
        note(UNDERWAY)
        return
    cluster.wait(reboot_nodes(cluster))
    cluster.wait(verify(cluster))
