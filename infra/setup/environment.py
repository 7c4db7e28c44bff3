"""Gives each node a Python that can run the job, and the runner."""

from __future__ import annotations

import sys
from typing import Any

from gpuflow.core.errors import GpuflowError
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import NodeSetup
from gpuflow.core.run.run import Run
from gpuflow.infra.attempts.launch import needed_modules
from gpuflow.infra.remote.commands import ask, put_runner, remove
from gpuflow.infra.remote.node import Node
from gpuflow.infra.setup.venvs import build_environment

_OLDEST_PYTHON = [3, 10]
_LOCATE = """
case $1 in "~/"*) set -- "$HOME/${1#??}" ;; esac
found=$(command -v "$1") && [ -x "$found" ] && echo "$found"
"""


async def install_software(
    run: Run, node: Node, secrets: dict[str, str], torch_backend: str | None, sharing: int
) -> NodeSetup:
    """`sharing` is the number of nodes on its machine."""
    job = run.job
    modules = needed_modules(job, run.dataset())
    await put_runner(node)
    # A node that has outlived an attempt starts from the same code as one that is new.
    await remove(node, f"{node.folder}/code")
    if job.environment.python:
        python = await _given_python(node, job.environment.python)
    elif node.is_controller and not job.environment.requirements:
        python = sys.executable
    else:
        python = await build_environment(run, node, secrets, modules, torch_backend)
    facts = await _describe(node, python, modules)
    note(f"{node.name}: Python is {python}")
    cores = max(1, facts["cores"] // sharing)
    return NodeSetup(python=python, cores=cores, has_torch="torch" not in facts["missing"])


async def _given_python(node: Node, python: str) -> str:
    found = await node.run(["sh", "-c", _LOCATE, "sh", python])
    if found.code:
        raise GpuflowError(f"{node.name} has no program {python}. Correct environment.python.")
    return found.stdout.strip()


async def _describe(node: Node, python: str, modules: list[str]) -> dict[str, Any]:
    request = {"folder": node.folder, "modules": ["torch", *modules]}
    facts: dict[str, Any] = await ask(node, python, "describe", **request)
    if facts["version"] < _OLDEST_PYTHON:
        raise GpuflowError(f"{node.name}: {python} is older than Python 3.10. Choose a newer one.")
    if missing := [name for name in modules if name in facts["missing"]]:
        raise GpuflowError(
            f"{node.name}: {python} lacks {', '.join(missing)}. Install that there, or leave "
            "environment.python out to have an environment built."
        )
    return facts
