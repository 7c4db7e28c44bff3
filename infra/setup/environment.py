"""Gives each node a Python that can run the job. One that uv builds is kept for later runs."""

from __future__ import annotations

import asyncio
import hashlib
import io
import shlex
import sys
import tomllib
import zipfile
from typing import Any

from packaging.specifiers import SpecifierSet
from uv import find_uv_bin

from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import NodeSetup
from gpuflow.core.run.run import Run
from gpuflow.core.store import keys
from gpuflow.core.torch_environment import has_modules, python_with, requirements_of
from gpuflow.infra.attempts.launch import needed_modules
from gpuflow.infra.remote.commands import BUILD_ENV, ask, disk_full, put_bytes, put_runner, remove
from gpuflow.infra.remote.node import Node
from gpuflow.infra.setup.container import find_engine, pull, start_container
from gpuflow.infra.setup.pins import CannotInstall, build_pinned
from gpuflow.infra.setup.uv import uv_on
from gpuflow.training.formats.events import redactor
from gpuflow.training.formats.files import digest_of, is_out_of_space
from gpuflow.training.formats.spec import REQUIREMENTS_POINTER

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
    elif not job.environment.requirements and _may_use_own_python(node, modules):
        python = await asyncio.to_thread(python_with, modules)
    else:
        python = await build_environment(run, node, secrets, modules, torch_backend)
    facts = await _describe(node, python, modules, job.environment.image)
    where = f"{facts['python']}, in {job.environment.image}" if image_id else python
    note(f"{node.name}: Python is {where}")
    cores = max(1, facts["cores"] // sum(other.machine == node.machine for other in nodes))
    has_torch = "torch" not in facts["missing"]
    return NodeSetup(python=python, cores=cores, has_torch=has_torch, image_id=image_id)


async def system_python(node: Node) -> str | None:
    """Return a Python that the node has already, and that can run the runner."""
    if node.is_controller:
        return sys.executable
    line = f"import ssl, sys; assert [*sys.version_info] >= {_OLDEST_PYTHON}; print(sys.executable)"
    found = await node.run(["python3", "-c", line])
    return None if found.code else found.stdout.strip()


def _may_use_own_python(node: Node, modules: list[str]) -> bool:
    """Return whether ours will do. A torch that we add to it may not fit a Slurm site's GPUs."""
    return node.is_controller and (not node.role.is_login or has_modules(modules))


async def _given_python(node: Node, python: str) -> str:
    found = await node.run(["sh", "-c", _LOCATE, "sh", python])
    if found.code:
        raise GpuflowError(f"{node.name} has no program {python}. Correct environment.python.")
    return found.stdout.strip()


async def _describe(
    node: Node, python: str, modules: list[str], image: str | None
) -> dict[str, Any]:
    request = {"folder": node.folder, "modules": ["torch", *modules], "tool_cache": node.tool_cache}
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
_NETWORK_FAULTS = ("error sending request", "Request failed after", "timed out", "dns error")


async def build_environment(
    run: Run, node: Node, secrets: dict[str, str], modules: list[str], torch_backend: str | None
) -> str:
    """Build the job's Python environment on the node, and return its interpreter."""
    environment = run.job.environment
    archive = await asyncio.to_thread(run.store.read, run.key(keys.REQUIREMENTS)) or b""
    requirements, project = _read_requirements(archive) if archive else ("", {})
    # Ours are resolved together with the user's, so that the user's pins decide.
    names = modules or ([] if archive else ["torch"])
    packages = names if run.job.train.uses_torchrun else requirements_of(names)
    # uv leaves these out, and a setup block counts on them.
    packages = [*packages, "pip", "setuptools"] if environment.setup else packages
    settings = {
        "GPUFLOW_BASE_PYTHON": _base_python(node, project.get("requires-python")),
        "GPUFLOW_REQUIREMENTS": requirements,
        "GPUFLOW_TORCH_BACKEND": torch_backend or "",
        **({"GPUFLOW_IS_SHARED": "1"} if node.role.is_login else {}),
        **{key: value for key, value in environment.env.items() if key.startswith("UV_")},
    }
    name = digest_of(hashlib.sha256(archive).hexdigest(), packages, settings)
    if archive:
        await put_bytes(node, archive, f"{node.folder}/{keys.REQUIREMENTS}")
    # On another's host, uv's own files lie where teardown can bound them.
    own_places = {
        "UV_CACHE_DIR": f"{node.tool_cache}/uv",
        "UV_PYTHON_INSTALL_DIR": f"{node.tool_cache}/tools/python",
    }
    keeps_wheels = node.role.compiled_key and "UV_CACHE_DIR" not in environment.env
    variables = {
        **({} if node.is_controller and not node.role.is_login else own_places),
        **environment.env,
        **secrets,
        **settings,
        "GPUFLOW_UV": find_uv_bin() if node.is_controller else await uv_on(node),
        "GPUFLOW_BUILT_FOR": f"{node.tool_cache}/uv/built-for" if keeps_wheels else "",
        "GPUFLOW_ARCHIVE": f"{node.folder}/{keys.REQUIREMENTS}",
    }

    async def build(folder: str, pins: str) -> None:
        own = {"GPUFLOW_ENV": folder, "GPUFLOW_PINS": pins}
        await _run_build(node, packages, variables | own, secrets)

    return f"{await build_pinned(run, node, name, build)}/venv/bin/python"


async def _run_build(
    node: Node, packages: list[str], variables: dict[str, str], secrets: dict[str, str]
) -> None:
    # Through standard input, as the variables may hold an index's password.
    exports = "".join(f"export {key}={shlex.quote(value)}\n" for key, value in variables.items())
    stdin = exports.encode() + BUILD_ENV.read_bytes()
    result = await node.run(["sh", "-s", "--", *packages], stdin=stdin, timeout=_BUILD_SECONDS)
    if result.code:
        said = redactor(secrets.values())(result.last_lines(25))
        if is_out_of_space(said):
            raise disk_full(node)
        kind = TryAgain if any(fault in said for fault in _NETWORK_FAULTS) else CannotInstall
        raise kind(f"{node.name}: the Python environment could not be built:\n{said}")
    for line in result.stdout.splitlines():
        note(f"{node.name}: {line}")


def _read_requirements(archive: bytes) -> tuple[str, dict[str, Any]]:
    """Return the file to install from and, if that is a pyproject.toml, its project table."""
    with zipfile.ZipFile(io.BytesIO(archive)) as members:
        name = members.read(REQUIREMENTS_POINTER).decode()
        text = members.read(name).decode("utf-8-sig") if name.endswith(".toml") else ""
    return name, tomllib.loads(text).get("project", {})


def _base_python(node: Node, wanted: str | None) -> str:
    """Return an interpreter, or a range of versions in which uv finds or downloads one."""
    own = ".".join(map(str, sys.version_info[:3]))
    if node.is_controller and not node.role.is_login and own in SpecifierSet(wanted or ""):
        return sys.executable
    return f">=3.10,{wanted}" if wanted else _USUAL_PYTHONS
