"""Installs the C compiler and Python's headers, with which torch and Triton build kernels."""

from __future__ import annotations

from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.progress import note
from gpuflow.infra.remote.node import Node
from gpuflow.infra.setup.drivers.facts import read_facts
from gpuflow.infra.setup.drivers.install import run_step

# A Python that uv downloads has its own headers.
_IS_THERE = """
command -v gcc && command -v g++ || exit
command -v python3 || exit 0
test -e "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h"
"""


async def install_compiler(node: Node, is_required: bool) -> None:
    if not node.role.may_install or not (await node.run(["sh", "-c", _IS_THERE])).code:
        return
    facts = await read_facts(node)
    try:
        await run_step(node, facts, ("compiler",))
    except TryAgain:
        raise
    except GpuflowError as error:
        if is_required:
            raise
        note(f"{node.name} has no compiler, which some models need: {error}")
