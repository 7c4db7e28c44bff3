"""Brings uv, which builds every environment, to where a job runs."""

from __future__ import annotations

import platform
from importlib.metadata import version
from pathlib import Path

from uv import find_uv_bin

from gpuflow.core.errors import GpuflowError
from gpuflow.core.store import Store, keys
from gpuflow.infra.remote.commands import remove
from gpuflow.infra.remote.node import Node

_DOWNLOAD = """
set -e
installer=$(curl --fail --silent --show-error --location "$1" || wget --quiet -O- "$1")
echo "$installer" | UV_UNMANAGED_INSTALL=$2 sh
"""
_DOWNLOAD_SECONDS = 600


async def uv_on(node: Node) -> str:
    """Return uv's path on the node. Ours is sent if it runs there; else the node downloads it."""
    release = version("uv")
    folder = f"{node.tool_cache}/tools/uv-{release}"

    async def works() -> bool:
        check = 'chmod +x "$1" && "$1" --version'
        return not (await node.run(["sh", "-c", check, "sh", f"{folder}/uv"])).code

    if await works():
        return f"{folder}/uv"
    if (await node.run(["uname", "-sm"])).stdout.split() == [platform.system(), platform.machine()]:
        await node.put(Path(find_uv_bin()), f"{folder}/uv")
        if await works():
            return f"{folder}/uv"
        await remove(node, f"{folder}/uv")
    url = f"https://astral.sh/uv/{release}/install.sh"
    result = await node.run(["sh", "-c", _DOWNLOAD, "sh", url, folder], timeout=_DOWNLOAD_SECONDS)
    if not await works():
        raise GpuflowError(
            f"{node.name} could not download uv, which builds its environment. Give it access "
            f"to {url}, or name an interpreter in environment.python.\n{result.last_lines(5)}"
        )
    return f"{folder}/uv"


def store_uv(store: Store) -> str | None:
    """Put our uv in the store for a scheduler's job, unless it is not for Linux. Return its key."""
    if platform.system() != "Linux":
        return None
    name = f"uv-{version('uv')}-{platform.machine()}"
    if name not in store.children(keys.TOOLS):
        store.upload(Path(find_uv_bin()), keys.tool(name))
    return keys.tool(name)
