"""Installs what the nodes lack: drivers, a Python environment and the runner."""

from gpuflow.core.progress import note
from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.infra.setup.install import Installer
from gpuflow.infra.setup.reuse import is_set_up
from gpuflow.tasks.stage import UNDERWAY, stage


@stage("install_drivers")
def install_drivers(context: RunContext) -> None:
    run, cluster = context.run, context.cluster
    if not cluster.nodes and not cluster.is_joined:
        note(f"{run.record.target}: the platform supplies the drivers")
    elif cluster.follower.is_following:
        note(UNDERWAY)
    elif cluster.has_only_verified_nodes:
        note("These nodes are set up already")
    elif cluster.record.warmth and context.wait(
        is_set_up(run, cluster.nodes, cluster.record, context.secrets)
    ):
        note("The driver and the environment are as the last run has left them")
    else:
        installer = Installer(run, cluster.nodes, cluster.record.setups, context.secrets)
        context.wait(installer.install())
