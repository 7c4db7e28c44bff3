"""Lets a run with `min_nodes` go on with the machines that it has, while others are made."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from gpuflow.core.concurrency import try_on_all
from gpuflow.core.errors import GpuflowError, NoCapacity, Superseded
from gpuflow.core.job.clouds import CloudTarget
from gpuflow.core.job.schema import Job
from gpuflow.core.progress import note
from gpuflow.core.units import count
from gpuflow.infra.remote.node import Node
from gpuflow.infra.remote.ssh import SshNode
from gpuflow.infra.targets.machines.cloud.health import is_alive
from gpuflow.infra.targets.machines.cloud.target import CloudMachines

# How long to wait before a zone that has had no capacity is asked again.
_NO_CAPACITY_SECONDS = 120.0


class ElasticMachines(CloudMachines):
    # The create that runs beside training. It outlives whoever waits for it, since one that is cut
    # short would leave the whole cluster unusable.
    _creating: asyncio.Task[None] | None = None
    # The nodes that it has made, and that have not joined yet.
    _fresh: frozenset[str] = frozenset()
    _has_had_nodes = False

    async def provision(self, job: Job, config: CloudTarget) -> list[Node]:
        if self._creating:
            await asyncio.wait([self._creating])
        nodes = await super().provision(job, config)
        self._has_had_nodes, self._fresh = True, self._fresh - {node.name for node in nodes}
        return nodes

    async def find_more_nodes(self, unfit: list[Node]) -> list[Node]:
        machines = {name: each.id for name, each in self._state.nodes.items() if each}
        self._fresh -= {node.name for node in unfit if machines.get(node.name) == node.cloud_id}
        names = [name for name in self._groups if name not in {n.name for n in self._nodes}]
        while self._fresh != frozenset(names):
            if not self._creating or self._creating.done():
                self._creating = asyncio.create_task(self._make(names))
            try:
                await asyncio.shield(self._creating)
            except NoCapacity as refusal:
                note(f"{refusal}\nAsking again later")
                await asyncio.sleep(_NO_CAPACITY_SECONDS)
        health = await self._check_health(only=names)
        if health.lost:
            self._fresh -= set(health.lost)
            raise GpuflowError("\n".join(f"{n} is lost: {why}" for n, why in health.lost.items()))
        await self._take(new := [health.present[name] for name in names])
        return list(new)

    def admit(self, new: list[Node]) -> list[Node]:
        self._fresh = frozenset()
        return super().admit(new)

    async def teardown(self) -> None:
        if self._creating:
            self._creating.cancel()
            await asyncio.gather(self._creating, return_exceptions=True)
        await super().teardown()

    async def _wait_for_nodes(self, replacements: int) -> list[SshNode]:
        # A run that detaches has nobody to grow it back, and so waits for all.
        if (
            self._has_had_nodes
            and not self._cluster.detaches
            and (nodes := await self._survivors())
        ):
            return nodes
        return await super()._wait_for_nodes(replacements)

    async def _survivors(self) -> list[SshNode] | None:
        """Return the nodes that answer now, if some are lost and the run can do without those."""
        listed = {each.id: each for each in await self._instances()}
        doomed = self._doomed if self._cluster.attempt is None else set()
        nodes = [
            self._node(name, machine)
            for name, machine in self._state.nodes.items()
            if machine and machine.root and is_alive(listed.get(machine.id))
            if name not in doomed | self._fresh
        ]
        unreached = await try_on_all(nodes, SshNode.reach)
        nodes = [node for node in nodes if node not in unreached]
        lost = [name for name in self._groups if name not in {node.name for node in nodes}]
        is_manual = any(self._groups[name].recovery == "manual" for name in lost)
        if not lost or is_manual or len(nodes) < self._config.fewest_nodes:
            return None
        if await self._held_among(lost, nodes):
            return None
        note(f"Going on with {count(len(nodes), 'node')}, while {', '.join(lost)} is replaced")
        return nodes

    async def _make(self, names: list[str]) -> None:
        needed = [name for name in names if name not in self._fresh]
        note(f"Replacing {', '.join(needed)}")
        await self._delete_machines_of(needed)
        machines = self._state.nodes | dict.fromkeys(needed)
        self._state.nodes = {name: machines[name] for name in self._groups}
        try:
            await self._create()
        except Superseded:
            raise
        except GpuflowError:
            with suppress(GpuflowError):
                await self._do_without(needed)
            raise
        self._fresh = frozenset(names)
