"""Readies new nodes while an elastic run trains on fewer, and lets them join at a checkpoint."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import NoReturn

from gpuflow.core.concurrency import alongside, on_all
from gpuflow.core.errors import GpuflowError, MustEnd, Superseded
from gpuflow.core.progress import note
from gpuflow.core.result import NodeSummary
from gpuflow.core.run.run import Run
from gpuflow.infra.attempts.follow import Paused
from gpuflow.infra.lifecycle.cluster import Cluster
from gpuflow.infra.remote.node import Node
from gpuflow.infra.setup.install import Installer
from gpuflow.infra.setup.prefetch import Prefetcher
from gpuflow.infra.setup.verify import take_findings, verify_alone

_RETRY_SECONDS = 30.0


async def follow_and_grow(
    run: Run, cluster: Cluster, find_secrets: Callable[[], dict[str, str]]
) -> bool:
    """Follow training. Return False at its end, or True once it has paused and has more nodes."""
    ready: list[Node] = []

    async def grow() -> NoReturn:
        unfit: list[Node] = []
        for _ in range(run.job.limits.recoveries + 1):
            new: list[Node] = []
            try:
                if not ready:
                    secrets = find_secrets()
                    new = await cluster.target.find_more_nodes(unfit)
                    await _make_ready(run, cluster, new, secrets)
                    ready.extend(new)
                    note(f"{_names(new)} will join at the next checkpoint")
                await cluster.target.request_pause()
                break
            except (Superseded, MustEnd):
                raise
            except GpuflowError as error:
                note(f"The run cannot grow yet: {error}")
                unfit += [] if ready else new
                await asyncio.sleep(_RETRY_SECONDS)
        else:
            note("The run stays on the nodes that it has, as limits.recoveries is used up")
        while True:
            await asyncio.Event().wait()

    try:
        await alongside(cluster.follower.follow("trained"), grow())
    except Paused:
        cluster.nodes = cluster.target.admit(ready)
        cluster.note_verified(ready)
        run.record.nodes = [
            NodeSummary.model_validate(n, from_attributes=True) for n in cluster.nodes
        ]
        what_trains = take_findings(run.record, cluster.nodes, cluster.record.setups)
        note(f"Grown back to {_names(cluster.nodes)}. {what_trains}")
        return True
    return False


async def _make_ready(run: Run, cluster: Cluster, new: list[Node], secrets: dict[str, str]) -> None:
    nodes, setups = [*cluster.nodes, *new], cluster.record.setups
    await on_all(new, lambda node: node.end_processes())
    installer = Installer(run, nodes, setups, secrets, only=new)
    await installer.install()
    await installer.reboot()
    await on_all(new, lambda node: verify_alone(node, setups[node.name], run.record.device))
    prefetcher = Prefetcher(run, nodes, secrets)
    await on_all(new, lambda node: prefetcher.warm_up(node, setups))


def _names(nodes: list[Node]) -> str:
    return ", ".join(node.name for node in nodes)
