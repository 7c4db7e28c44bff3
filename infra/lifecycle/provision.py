"""Gets a run its nodes, and deals with whatever an earlier owner left on them."""

from __future__ import annotations

from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import NoCapacity
from gpuflow.core.progress import note
from gpuflow.core.result import NodeSummary
from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.attempts.training import Training
from gpuflow.infra.remote.node import Node


async def provision_nodes(cluster: Cluster) -> None:
    run = cluster.run
    run.record.torn_down, cluster.is_underway = False, False
    cluster.nodes = []
    cluster.nodes = await _from_any_target(cluster)
    cluster.has_had_nodes = True
    if not cluster.nodes:
        # A managed job has none to work on.
        return
    training = Training.left_open(cluster)
    cluster.is_underway = training is not None and await training.is_sound()
    if cluster.is_underway:
        note("Training has carried on meanwhile, and is left to run")
        return
    if training is not None:
        await training.close()
    if run.record.setups:
        await on_all(cluster.nodes, lambda node: node.end_processes())
    run.record.nodes = [_summary(node) for node in cluster.nodes]
    note(f"{run.record.target}: {', '.join(node.name for node in cluster.nodes)}")


async def _from_any_target(cluster: Cluster) -> list[Node]:
    """Each is tried once, beginning with the one whose nodes the run may still have."""
    run = cluster.run
    refusals: list[str] = []
    paths = list(run.job.targets())
    first = run.record.choice if run.record.placement else 0
    for choice in [first, *(each for each in range(len(paths)) if each != first)]:
        if choice != run.record.choice:
            cluster.choose_target(choice)
        if refusals:
            note(f"Trying {paths[choice]}, on {run.record.target}")
        try:
            return await cluster.target.provision(run.save)
        except NoCapacity as refusal:
            refusals.append(str(refusal))
    raise NoCapacity(
        "\n".join(["No zone could supply the machines:", *refusals])
        + "\nTry later, add zones or fallbacks, or ask for more quota."
    )


def _summary(node: Node) -> NodeSummary:
    rented = {"cloud_id": node.cloud_id, "public_address": node.public_address}
    return NodeSummary(name=node.name, address=node.address, gpus=[], **rented)
