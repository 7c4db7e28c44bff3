"""Has one node fetch its data ahead of an attempt, while it or the others are busy."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace

from gpuflow.core.errors import GpuflowError, Superseded
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import NodeSetup
from gpuflow.core.run.run import Run
from gpuflow.core.units import size
from gpuflow.infra.attempts.launch import launch_for
from gpuflow.infra.attempts.read_access import with_read_access
from gpuflow.infra.remote.node import Node
from gpuflow.infra.targets.access import Access
from gpuflow.infra.targets.base import Status
from gpuflow.infra.targets.machines.runners import Runners
from gpuflow.training.formats.launch import Launch


class Prefetcher:
    def __init__(self, run: Run, nodes: list[Node], secrets: dict[str, str]) -> None:
        self._run, self._nodes, self._secrets = run, nodes, secrets
        # All nodes share one access, as each new one replaces the signatures in the store.
        self._granting, self._with_access = asyncio.Lock(), dict[str, str]()

    async def fetch(self, node: Node, setup: NodeSetup, until: Callable[[], bool]) -> None:
        """Fetch shards and inputs. The shard stage checks them, and reports any trouble."""
        if until():
            return
        # With no driver the GPUs are not counted yet, so nodes are taken to be alike unless said.
        gpus = {each.name: each.role.gpus or 1 for each in self._nodes}
        launch = launch_for(self._run, 0, "prefetch", gpus)
        if not (launch.nodes[self._nodes.index(node)].shards or launch.inputs):
            return
        try:
            status = await self._carry_out(launch, node, setup, until)
        except Superseded:
            raise
        except GpuflowError as error:
            note(f"{node.name}: the rest of its data waits for the shard stage: {error}")
            return
        if fetched := max((event.get("done", 0) for _, event in status.events), default=0):
            what = "inputs" if launch.inputs else "shards"
            note(f"{node.name}: prefetched {size(fetched)} of its {what}")

    async def warm_up(self, node: Node, setups: Mapping[str, NodeSetup]) -> None:
        """Do all on a node that would otherwise keep the others waiting once it has joined them."""
        gpus = {each.name: len(setups[each.name].gpus) for each in self._nodes}
        launch = launch_for(self._run, 0, "warm-up", gpus)
        status = await self._carry_out(launch, node, setups[node.name], lambda: False)
        if status.phase != "succeeded":
            said = (event["text"] for _, event in status.events if event["kind"] == "failed")
            raise GpuflowError(next(said, f"{node.name}: its processes have vanished"))

    async def _carry_out(
        self, launch: Launch, node: Node, setup: NodeSetup, until: Callable[[], bool]
    ) -> Status:
        run = self._run
        async with self._granting:
            self._with_access = self._with_access or await with_read_access(
                run.store, launch, self._secrets
            )
        own = replace(launch, nodes=[launch.nodes[self._nodes.index(node)]])
        runners = Runners(own, {node.name: setup}, run.store, run.lease.confirm)
        await runners.start([node], {node.name: node.address}, self._with_access, Access())
        if not (status := await runners.follow([node], until)).has_ended:
            await node.end_processes()
        return status
