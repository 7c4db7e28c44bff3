"""Gives each node a Python that can run the job, our agent, and the user's code."""

from __future__ import annotations

import sys
from typing import Any

from gpuflow.core.errors import GpuflowError
from gpuflow.core.job.schema import Job, runs_own_program
from gpuflow.core.progress import note
from gpuflow.core.run.run import CODE
from gpuflow.infra.attempts.cluster import Cluster, Setup, agent_archive, agent_path, ask_agent
from gpuflow.infra.remote.commands import put_bytes, remove
from gpuflow.infra.remote.node import COMMAND_SECONDS, Node
from gpuflow.infra.setup.venvs import build_environment
from gpuflow.training.formats.shards import Dataset

_OLDEST_PYTHON = [3, 10]
_LOCATE = """
case $1 in "~/"*) set -- "$HOME/${1#??}" ;; esac
found=$(command -v "$1") && [ -x "$found" ] && echo "$found"
"""


async def install_software(cluster: Cluster, node: Node, torch_backend: str | None) -> None:
    job = cluster.run.job
    modules = needed_modules(job, cluster.run.dataset())
    await put_bytes(node, agent_archive(), agent_path(node))
    if job.environment.python:
        python = await _given_python(node, job.environment.python)
    elif node.is_controller and not job.environment.requirements:
        python = sys.executable
    else:
        python = await build_environment(cluster, node, modules, torch_backend)
    facts = await _describe(node, python, modules)
    sharing = sum(other.machine == node.machine for other in cluster.nodes)
    cores = max(1, facts["cores"] // sharing)
    cluster.set_up(node, Setup(python, facts["path"], cores, "torch" not in facts["missing"]))
    await _send_code(cluster, node)
    note(f"{node.name}: Python is {python}")


def needed_modules(job: Job, dataset: Dataset | None) -> list[str]:
    """What must be importable on a node. Each is also the name of its package."""
    if runs_own_program(job):
        return ["torch"] if job.train.script else []
    images = dataset is not None and dataset.kind == "images"
    # What lies on the nodes is not known before their Python has looked at it.
    vision = images or job.data.on_nodes or job.model.is_torchvision
    vision = vision or "trivial" in job.train.augment
    return ["torch", "numpy", *(["torchvision"] if vision else [])]


def code_dir(node: Node) -> str:
    return f"{node.folder}/code"


async def _given_python(node: Node, python: str) -> str:
    found = await node.run(["sh", "-c", _LOCATE, "sh", python])
    if found.code:
        raise GpuflowError(f"{node.name} has no program {python}. Correct environment.python.")
    return found.stdout.strip()


async def _describe(node: Node, python: str, modules: list[str]) -> dict[str, Any]:
    request = {"folder": node.folder, "modules": ["torch", *modules]}
    facts: dict[str, Any] = await ask_agent(node, python, "describe", COMMAND_SECONDS, request)
    if facts["version"] < _OLDEST_PYTHON:
        raise GpuflowError(f"{node.name}: {python} is older than Python 3.10. Choose a newer one.")
    if missing := [name for name in modules if name in facts["missing"]]:
        raise GpuflowError(
            f"{node.name}: {python} lacks {', '.join(missing)}. Install that there, or leave "
            "environment.python out to have an environment built."
        )
    return facts


async def _send_code(cluster: Cluster, node: Node) -> None:
    if cluster.run.job.train.workdir is not None:
        archive = f"{node.folder}/{CODE}"
        await cluster.send(node, cluster.run.key(CODE), archive)
        await remove(node, code_dir(node))
        await cluster.ask(node, "unpack-code", archive=archive, folder=code_dir(node))
