"""Has a node fetch its shards while its driver is being installed."""

from __future__ import annotations

import asyncio
from dataclasses import replace

from gpuflow.core.errors import Displaced, GpuflowError
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import NodeSetup
from gpuflow.core.run.run import Run
from gpuflow.core.units import size
from gpuflow.infra.attempts.launch import launch_for
from gpuflow.infra.remote.node import Node
from gpuflow.infra.targets.runners import Runners


async def prefetch(
    run: Run, nodes: list[Node], node: Node, setup: NodeSetup, installed: asyncio.Event
) -> None:
    """Only a head start: the shard stage checks what has arrived, and reports any trouble."""
    if installed.is_set():
        return
    # With no driver the GPUs are not counted yet, so nodes are taken to be alike unless said.
    launch = launch_for(run, 0, "prefetch", {each.name: each.role.gpus or 1 for each in nodes})
    if not (share := launch.nodes[nodes.index(node)]).shards:
        return
    runners = Runners(
        replace(launch, nodes=[share]), {node.name: setup}, run.store, run.lease.confirm
    )
    try:
        await runners.start([node], {node.name: node.address}, secrets={})
        if not (status := await runners.follow([node], until=installed.is_set)).has_ended:
            await node.end_processes()
    except Displaced:
        raise
    except GpuflowError as error:
        note(f"{node.name}: its other shards wait for the shard stage: {error}")
        return
    if fetched := max((event.get("done", 0) for _, event in status.events), default=0):
        note(f"{node.name}: prefetched {size(fetched)} of its shards")
