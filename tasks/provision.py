"""Gets the nodes."""

from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.lifecycle.provision import provision_nodes
from gpuflow.tasks.stage import stage


@stage("provision")
def provision(cluster: Cluster) -> None:
    cluster.wait(provision_nodes(cluster))
