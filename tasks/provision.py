"""Gets the cluster."""

from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.infra.lifecycle.provision import provision_cluster
from gpuflow.tasks.stage import stage


@stage("provision")
def provision(context: RunContext) -> None:
    context.wait(provision_cluster(context))
