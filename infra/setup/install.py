"""Sets up the nodes before and after their reboot, and prefetches their shards meanwhile."""

from __future__ import annotations

import asyncio
from dataclasses import replace

from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import GpuflowError, Superseded
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import NodeSetup
from gpuflow.core.run.run import Run
from gpuflow.core.units import size
from gpuflow.infra.attempts.launch import launch_for
from gpuflow.infra.remote.node import Node
from gpuflow.infra.setup.compiler import install_compiler
from gpuflow.infra.setup.container import find_engine, pull
from gpuflow.infra.setup.drivers.facts import Facts, read_facts
from gpuflow.infra.setup.drivers.install import install, reboot_as_needed
from gpuflow.infra.setup.drivers.plan import torch_backend
from gpuflow.infra.setup.environment import install_software
from gpuflow.infra.setup.fabric import activate_efa, install_efa, wait_for_rdma
from gpuflow.infra.setup.recipes import recipes_for, run_recipes
from gpuflow.infra.targets.access import Access
from gpuflow.infra.targets.machines.runners import Runners


class Installer:
    def __init__(
        self, run: Run, nodes: list[Node], setups: dict[str, NodeSetup], secrets: dict[str, str]
    ) -> None:
        """Prepare to install on the nodes. The results go into `setups`."""
        self._run, self._nodes, self._setups, self._secrets = run, nodes, setups, secrets
        self._remote = [node for node in nodes if not node.is_controller]
        self._with_drivers = [node for node in self._remote if node.role.gpus != 0]

    async def install(self) -> None:
        """Install all that can be installed before a reboot."""
        for setup in self._setups.values():
            setup.made_from = None
        self._note_if_no_drivers("drivers left alone")
        await on_all(self._nodes, self._install)

    async def reboot(self) -> None:
        self._note_if_no_drivers("not rebooted")
        await on_all(self._nodes, self._reboot)

    async def _install(self, node: Node) -> None:
        await run_recipes(self._run, node, "before_driver")
        facts, installed = await self._facts(node), asyncio.Event()
        engine = self._run.job.environment.image and await find_engine(node)
        # First, as a requirement may have to be built with it.
        if not engine and (self._run.job.train.compile or (facts and facts.gpus)):
            await install_compiler(node, is_required=self._run.job.train.compile)

        async def drivers() -> None:
            if facts:
                await install(node, facts)
                await install_efa(node)
            installed.set()

        async def all_else() -> None:
            if not self._waits_for_driver(node):
                await self._install_software(node, facts)
                await prefetch(self._run, self._nodes, node, self._setups[node.name], installed)
            elif engine and not recipes_for(node, "after_driver"):
                note(f"{node.name}: pulling {self._run.job.environment.image}")
                await pull(self._run, node, engine, self._secrets)

        await on_all([drivers, all_else], lambda work: work())

    async def _reboot(self, node: Node) -> None:
        if node in self._with_drivers:
            await reboot_as_needed(node)
            await activate_efa(node)
            await wait_for_rdma(node)
        if self._waits_for_driver(node):
            await run_recipes(self._run, node, "after_driver")
            await self._install_software(node, await self._facts(node))

    def _waits_for_driver(self, node: Node) -> bool:
        """Return whether the environment can only be built once the driver works.

        A later recipe may install the job's Python, or a library to build against. A container gets
        the GPUs that work when it starts.
        """
        return bool(recipes_for(node, "after_driver") or self._run.job.environment.image)

    async def _facts(self, node: Node) -> Facts | None:
        return await read_facts(node) if node in self._with_drivers else None

    async def _install_software(self, node: Node, facts: Facts | None) -> None:
        backend = torch_backend(facts) if facts else None
        self._setups[node.name] = await install_software(
            self._run, self._nodes, node, self._secrets, backend
        )

    def _note_if_no_drivers(self, outcome: str) -> None:
        if not self._with_drivers:
            note(f"{'target.gpus is 0' if self._remote else self._run.record.target}: {outcome}")


async def prefetch(
    run: Run, nodes: list[Node], node: Node, setup: NodeSetup, installed: asyncio.Event
) -> None:
    """Fetch shards while the install runs. The shard stage checks them, and reports trouble."""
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
        await runners.start([node], {node.name: node.address}, {}, Access())
        if not (status := await runners.follow([node], until=installed.is_set)).has_ended:
            await node.end_processes()
    except Superseded:
        raise
    except GpuflowError as error:
        note(f"{node.name}: its other shards wait for the shard stage: {error}")
        return
    if fetched := max((event.get("done", 0) for _, event in status.events), default=0):
        note(f"{node.name}: prefetched {size(fetched)} of its shards")
