"""Tells whether a warm cluster's nodes are set up and verified as a run needs them."""

from __future__ import annotations

import asyncio
import hashlib

from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import GpuflowError, NodeLost, TryAgain
from gpuflow.core.run.cluster import ClusterRecord, NodeSetup
from gpuflow.core.run.run import Run
from gpuflow.core.store import keys
from gpuflow.infra.attempts.launch import needed_modules
from gpuflow.infra.remote.commands import ask, runner_archive
from gpuflow.infra.remote.node import Node
from gpuflow.infra.setup.container import find_engine, pull
from gpuflow.training.formats.files import digest_of

# Those of the job's variables that bear on its environment, or on what verify has tried.
_VARIABLES = ("UV_", "PIP_", "NCCL_", "GLOO_", "CUDA_", "FI_", "LD_", "PATH")


def mark_set_up(run: Run, nodes: list[Node], setups: dict[str, NodeSetup]) -> None:
    digest = _digest(run, nodes, needed_modules(run.job, run.dataset()))
    for node in nodes:
        setups[node.name].made_from = digest


async def is_set_up(
    run: Run, nodes: list[Node], cluster: ClusterRecord, secrets: dict[str, str]
) -> bool:
    """Return whether warm nodes were set up from the same inputs, and are still intact."""
    modules = needed_modules(run.job, await asyncio.to_thread(run.dataset))
    digest = await asyncio.to_thread(_digest, run, nodes, modules)

    async def is_intact(node: Node) -> bool:
        if (setup := cluster.setups.get(node.name)) is None or setup.made_from != digest:
            return False
        # A tag may have been given to another image.
        if setup.image_id and setup.image_id != await pull(
            run, node, await find_engine(node), secrets
        ):
            return False
        try:
            return bool(await ask(node, setup.python, "recheck", modules=modules, gpus=setup.gpus))
        except (TryAgain, NodeLost):
            raise
        except GpuflowError:
            return False

    return all(await on_all(nodes, is_intact))


def _digest(run: Run, nodes: list[Node], modules: list[str]) -> str:
    environment, recipes = run.job.environment, (r for node in nodes for r in node.role.recipes)
    files = [keys.REQUIREMENTS, *sorted({keys.recipe_name(each.script) for each in recipes})]
    contents = [runner_archive(), *(run.store.read(run.key(name)) or b"" for name in files)]
    return digest_of(
        [hashlib.sha256(content).hexdigest() for content in contents],
        # These change with a reboot.
        [[node.name, node.machine, node.address] for node in nodes],
        [environment.image, environment.image and run.job.data.on_nodes],
        [environment.python, modules, run.job.train.compile, run.job.train.uses_torchrun],
        bool(environment.setup),
        sorted(item for item in environment.env.items() if item[0].startswith(_VARIABLES)),
    )
