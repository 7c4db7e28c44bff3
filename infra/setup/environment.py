"""Gives each node a Python that can run the job. One that uv builds is kept for later runs."""

from __future__ import annotations

import asyncio
import hashlib
import platform
import shlex
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from uv import find_uv_bin

from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import NodeSetup
from gpuflow.core.run.run import Run
from gpuflow.core.store import keys
from gpuflow.infra.attempts.launch import needed_modules, read_requirements
from gpuflow.infra.remote.commands import ask, disk_full, put_bytes, put_runner, remove, script
from gpuflow.infra.remote.node import Node
from gpuflow.infra.setup.container import find_engine, pull, start_container
from gpuflow.training.formats.events import redactor
from gpuflow.training.formats.files import digest_of, is_out_of_space

_OLDEST_PYTHON = [3, 10]
_LOCATE = """
case $1 in "~/"*) set -- "$HOME/${1#??}" ;; esac
found=$(command -v "$1") && [ -x "$found" ] && echo "$found"
"""


async def install_software(
    run: Run, nodes: list[Node], node: Node, secrets: dict[str, str], torch_backend: str | None
) -> NodeSetup:
    job, image_id = run.job, None
    modules = needed_modules(job, run.dataset())
    await put_runner(node)
    # A node that has outlived an attempt starts from the same code as one that is new.
    await remove(node, f"{node.folder}/code")
    if job.environment.image:
        image_id = await pull(run, node, engine := await find_engine(node), secrets)
        python = await start_container(run, node, nodes.index(node), engine, image_id, secrets)
    elif job.environment.python:
        python = await _given_python(node, job.environment.python)
    elif node.is_controller and not job.environment.requirements:
        python = sys.executable
    else:
        python = await build_environment(run, node, secrets, modules, torch_backend)
    facts = await _describe(node, python, modules, job.environment.image)
    where = f"{facts['python']}, in {job.environment.image}" if image_id else python
    note(f"{node.name}: Python is {where}")
    cores = max(1, facts["cores"] // sum(other.machine == node.machine for other in nodes))
    has_torch = "torch" not in facts["missing"]
    return NodeSetup(python=python, cores=cores, has_torch=has_torch, image_id=image_id)


async def _given_python(node: Node, python: str) -> str:
    found = await node.run(["sh", "-c", _LOCATE, "sh", python])
    if found.code:
        raise GpuflowError(f"{node.name} has no program {python}. Correct environment.python.")
    return found.stdout.strip()


async def _describe(
    node: Node, python: str, modules: list[str], image: str | None
) -> dict[str, Any]:
    request = {"folder": node.folder, "modules": ["torch", *modules], "compiles": True}
    facts: dict[str, Any] = await ask(node, python, "describe", **request)
    remedy = "Install that there, or leave environment.python out to have an environment built."
    if image:
        python = f"the Python of {image}"
        remedy = "Choose an image that has that, or list it in environment.requirements."
    if facts["version"] < _OLDEST_PYTHON:
        raise GpuflowError(f"{node.name}: {python} is older than Python 3.10. Choose a newer one.")
    if missing := [name for name in modules if name in facts["missing"]]:
        raise GpuflowError(f"{node.name}: {python} lacks {', '.join(missing)}. {remedy}")
    return facts


_BUILD_SECONDS = 3600
# The newest Python is left out, as pinned packages often have no wheels for it.
_USUAL_PYTHONS = ">=3.10,<3.14"
_OLDEST = {"torch": ">=2.6", "timm": ">=1.0.15"}
_NETWORK_FAULTS = ("error sending request", "Request failed after", "timed out", "dns error")
_DOWNLOAD = """
set -e
installer=$(curl --fail --silent --show-error --location "$1" || wget --quiet -O- "$1")
echo "$installer" | UV_UNMANAGED_INSTALL=$2 sh
"""
_DOWNLOAD_SECONDS = 600


async def build_environment(
    run: Run, node: Node, secrets: dict[str, str], modules: list[str], torch_backend: str | None
) -> str:
    """Returns the environment's interpreter."""
    environment = run.job.environment
    archive = await asyncio.to_thread(run.store.read, run.key(keys.REQUIREMENTS)) or b""
    requirements, project = read_requirements(archive) if archive else ("", {})
    # Ours are resolved together with the user's, so that the user's pins decide.
    floors = {} if run.job.train.script else _OLDEST
    packages = [name + floors.get(name, "") for name in modules or ([] if archive else ["torch"])]
    settings = {
        "GPUFLOW_BASE_PYTHON": _base_python(node, project.get("requires-python")),
        "GPUFLOW_REQUIREMENTS": requirements,
        "GPUFLOW_TORCH_BACKEND": torch_backend or "",
        **{key: value for key, value in environment.env.items() if key.startswith("UV_")},
    }
    name = digest_of(hashlib.sha256(archive).hexdigest(), packages, settings)
    folder = f"{node.tool_cache}/envs/{name}"
    if archive:
        await put_bytes(node, archive, f"{node.folder}/{keys.REQUIREMENTS}")
    # On another's host, uv's own files lie where teardown can bound them.
    own_places = {
        "UV_CACHE_DIR": f"{node.tool_cache}/uv",
        "UV_PYTHON_INSTALL_DIR": f"{node.tool_cache}/tools/python",
    }
    variables = {
        **({} if node.is_controller else own_places),
        **environment.env,
        **secrets,
        **settings,
        "GPUFLOW_UV": await uv_on(node),
        "GPUFLOW_ENV": folder,
        "GPUFLOW_ARCHIVE": f"{node.folder}/{keys.REQUIREMENTS}",
    }
    # Through standard input, as the variables may hold an index's password.
    exports = "".join(f"export {key}={shlex.quote(value)}\n" for key, value in variables.items())
    stdin = exports.encode() + script("build_env.sh")
    result = await node.run(["sh", "-s", "--", *packages], stdin=stdin, timeout=_BUILD_SECONDS)
    if result.code:
        said = redactor(secrets.values())(result.last_lines(25))
        if is_out_of_space(said):
            raise disk_full(node)
        kind = TryAgain if any(fault in said for fault in _NETWORK_FAULTS) else GpuflowError
        raise kind(f"{node.name}: the Python environment could not be built:\n{said}")
    for line in result.stdout.splitlines():
        note(f"{node.name}: {line}")
    return f"{folder}/venv/bin/python"


def _base_python(node: Node, wanted: str | None) -> str:
    """An interpreter, or versions among which uv finds or downloads one."""
    own = ".".join(map(str, sys.version_info[:3]))
    if node.is_controller and own in SpecifierSet(wanted or ""):
        return sys.executable
    return f">=3.10,{wanted}" if wanted else _USUAL_PYTHONS


async def uv_on(node: Node) -> str:
    """Our own copy is sent if it runs there. Else the node downloads the same release."""
    if node.is_controller:
        return find_uv_bin()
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
