"""Tells whether nodes are set up and verified already, as a run needs them."""

from __future__ import annotations

import asyncio
import hashlib
from contextlib import suppress
from typing import Any

from gpuflow.core import clock
from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import GpuflowError, NodeLost, TryAgain
from gpuflow.core.home import gpuflow_home
from gpuflow.core.run.cluster import ClusterRecord, NodeSetup
from gpuflow.core.run.run import Run
from gpuflow.core.store import keys
from gpuflow.infra.attempts.launch import needed_modules
from gpuflow.infra.remote.commands import ask, runner_archive
from gpuflow.infra.remote.node import Node
from gpuflow.infra.setup.container import find_engine, pull
from gpuflow.infra.setup.pins import fits_pins
from gpuflow.training.formats.files import digest_of

# Those of the job's variables that bear on its environment, or on what verify has tried.
_VARIABLES = ("UV_", "PIP_", "NCCL_", "GLOO_", "CUDA_", "FI_", "LD_", "PATH")


class LastCheck:
    """This machine's note of when the same nodes, GPUs and software last passed their check."""

    _HOLDS_SECONDS = 600

    def __init__(self, run: Run, nodes: list[Node], found: list[Any]) -> None:
        digest = digest_of(_digest(run, nodes, needed_modules(run.job, run.dataset())), found)
        self._path = gpuflow_home() / "verified" / digest

    def seconds_ago(self) -> float | None:
        """Return its age, or None if it has never passed or is too old to count."""
        with suppress(OSError, ValueError):
            if 0 <= (age := clock.now() - float(self._path.read_text())) < self._HOLDS_SECONDS:
                return age
        return None

    def forget(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def renew(self) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            for other in self._path.parent.iterdir():
                if other.stat().st_mtime < clock.now() - self._HOLDS_SECONDS:
                    other.unlink()
            self._path.write_text(str(clock.now()))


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
            recheck = ask(node, setup.python, "recheck", modules=modules, gpus=setup.gpus)
            return all(await on_all([recheck, fits_pins(run, node, setup.python)], lambda c: c))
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
