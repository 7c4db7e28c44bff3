"""Installs what the nodes lack: drivers, a Python environment, the user's code."""

from gpuflow.core.progress import note
from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.setup.install import install_on_nodes
from gpuflow.infra.targets.managed.stages import leave_drivers
from gpuflow.tasks.stage import UNDERWAY, stage


@stage("install_drivers", managed=leave_drivers)
def install_drivers(cluster: Cluster) -> None:
    if cluster.is_underway:
        note(UNDERWAY)
        return
    cluster.wait(install_on_nodes(cluster))
