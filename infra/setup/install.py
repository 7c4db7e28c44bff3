"""The order in which a node is set up, around its reboot."""

from __future__ import annotations

import asyncio

from gpuflow.core.concurrency import on_all
from gpuflow.core.progress import note
from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.remote.node import Node
from gpuflow.infra.setup.drivers.facts import Facts, read_facts
from gpuflow.infra.setup.drivers.install import install, reboot_as_needed
from gpuflow.infra.setup.drivers.plan import torch_backend
from gpuflow.infra.setup.environment import install_software
from gpuflow.infra.setup.fabric import activate_efa, install_efa
from gpuflow.infra.setup.prefetch import send_ahead
from gpuflow.infra.setup.recipes import recipes_for, run_recipes


async def install_on_nodes(cluster: Cluster) -> None:
    managed = _with_managed_drivers(cluster, "drivers left alone")

    async def set_up(node: Node) -> None:
        await run_recipes(cluster, node, "before_driver")
        facts = await read_facts(node) if node in managed else None
        installed = asyncio.Event()

        async def drivers() -> None:
            if facts:
                await install(node, facts)
                await install_efa(node)
            installed.set()

        async def all_else() -> None:
            # A later recipe may be what installs the job's Python, or a library to build against.
            if not recipes_for(node, "after_driver"):
                await _install_software(cluster, node, facts)
                await send_ahead(cluster, node, lambda: not installed.is_set())

        await on_all([drivers, all_else], lambda work: work())

    await on_all(cluster.nodes, set_up)


async def reboot_nodes(cluster: Cluster) -> None:
    managed = _with_managed_drivers(cluster, "not rebooted")

    async def finish(node: Node) -> None:
        if node in managed:
            await reboot_as_needed(node)
            await activate_efa(node)
        if recipes_for(node, "after_driver"):
            await run_recipes(cluster, node, "after_driver")
            facts = await read_facts(node) if node in managed else None
            await _install_software(cluster, node, facts)

    await on_all(cluster.nodes, finish)


def _with_managed_drivers(cluster: Cluster, otherwise: str) -> list[Node]:
    remote = [node for node in cluster.nodes if not node.is_controller]
    managed = [node for node in remote if node.role.gpus != 0]
    if not managed:
        note(f"{'target.gpus is 0' if remote else cluster.run.record.target}: {otherwise}")
    return managed


async def _install_software(cluster: Cluster, node: Node, facts: Facts | None) -> None:
    await install_software(cluster, node, torch_backend(facts) if facts else None)
