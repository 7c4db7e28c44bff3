"""Starts a container of `environment.image` on each node, in which all of the job runs.

The node's Python is then a script that enters the container, so no other stage knows of it.
"""

from __future__ import annotations

import asyncio
import base64
import posixpath
import shlex

from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.job.environment import full_image_name, registry_auth
from gpuflow.core.progress import note
from gpuflow.core.run.run import Run
from gpuflow.core.store import keys
from gpuflow.infra.attempts.shards import data_dir
from gpuflow.infra.remote.commands import (
    ask,
    disk_full,
    enter_path,
    put_bytes,
    run_checked,
    with_variables,
)
from gpuflow.infra.remote.node import BULK_SECONDS, Node
from gpuflow.infra.setup.drivers.facts import read_facts
from gpuflow.infra.setup.drivers.install import run_step
from gpuflow.infra.setup.uv import uv_on
from gpuflow.training.formats.events import redactor
from gpuflow.training.formats.files import digest_of, is_out_of_space

_FIND_ENGINE = """
for engine; do
    if $engine info >/dev/null 2>&1; then echo "$engine" && exit; fi
done
"""
_GPU_STATE = """
nvidia-smi -L >/dev/null 2>&1 || exit 0
case $1 in
*docker) command -v nvidia-container-runtime-hook ;;
*) grep -rls nvidia.com/gpu /etc/cdi /var/run/cdi | grep . ;;
esac >/dev/null && echo ready || echo lacking
"""
_FIND_PYTHON = 'for name; do command -v "$name" && exit; done; exit 3'
_WRITE = (
    'umask 077 && mkdir -p "${1%/*}" && cat >"$1.new" && chmod 700 "$1.new" && mv "$1.new" "$1"'
)
_NETWORK_FAULTS = ("timeout", "connection reset", "unexpected EOF", "toomanyrequests", "503")


async def find_engine(node: Node) -> str:
    """Return the command for Docker or podman. If there is neither, install one where allowed."""
    # On a machine that we may change, root may run what the user may not.
    engines = ["docker", "podman"]
    if node.role.may_install:
        engines += ["sudo -n docker", "sudo -n podman"]
    argv = ["sh", "-c", _FIND_ENGINE, "sh", *engines]
    if not (found := (await node.run(argv)).stdout.strip()) and node.role.may_install:
        await run_step(node, await read_facts(node), ("container-engine",))
        found = (await node.run(argv)).stdout.strip()
    if not found:
        could_allow = not node.is_controller and not node.role.may_install
        remedy = ", or set target.allow_install" if could_allow else ""
        raise GpuflowError(
            f"{node.name}: environment.image needs Docker or podman, and neither `docker info` "
            f"nor `podman info` works there. Install one{remedy}."
        )
    return found


async def pull(run: Run, node: Node, engine: str, secrets: dict[str, str]) -> str:
    """Pull the job's image, and return its id."""
    image, auth = str(run.job.environment.image), registry_auth(run.job.environment, secrets)
    # podman does not take a name with no registry for one of Docker Hub's.
    name = full_image_name(image)
    argv, stdin = (
        ["sh", "-s", "--", engine, image, name],
        with_variables("container_pull.sh", AUTH=auth),
    )
    result = await node.run(argv, stdin=stdin.encode(), timeout=BULK_SECONDS)
    said = redactor(secrets.values())("\n".join(result.stderr.strip().splitlines()[-8:]))
    if result.code:
        if is_out_of_space(said):
            raise disk_full(node, "its container images")
        kind = TryAgain if any(fault in said for fault in _NETWORK_FAULTS) else GpuflowError
        raise kind(
            f"{node.name}: the image {image} cannot be pulled:\n{said}\nCheck its name and, for a "
            "private one, GPUFLOW_REGISTRY_USER and GPUFLOW_REGISTRY_PASSWORD."
        )
    if result.stdout.startswith("stale"):
        note(f"{node.name}: {image} cannot be pulled, so the node's own copy is used: {said}")
    return result.stdout.split()[-1]


async def start_container(
    run: Run, node: Node, rank: int, engine: str, image_id: str, secrets: dict[str, str]
) -> str:
    """Start the job's container, and return its Python. The node's driver must work by now."""
    mounts = [f"{each}:{each}" for each in dict.fromkeys(_folders(run, node, rank))]
    settings = {
        "ENGINE": engine,
        "NAME": f"gpuflow-{digest_of(node.folder)}",
        "IMAGE": image_id,
        "FOLDER": node.folder,
        "CACHE": node.tool_cache,
        "GPUS": "yes" if await _offer_gpus(node, engine) else "no",
        "MOUNTS": "\n".join(mounts),
    }
    enter = enter_path(node)
    await _write(node, enter, "#!/bin/sh\n" + with_variables("container_enter.sh", **settings))
    await run_checked(node, [enter, "--remove"], "removing its last container")
    wanted = [run.job.environment.python] if run.job.environment.python else ["python3", "python"]
    found = await node.run([enter, "sh", "-c", _FIND_PYTHON, "sh", *wanted], timeout=BULK_SECONDS)
    if found.code:
        problem = (
            f"has no {wanted[0]}" if found.code == 3 else f"does not start:\n{found.last_lines()}"
        )
        raise GpuflowError(
            f"{node.name}: the image {run.job.environment.image} {problem}\nAn image needs sh, and "
            "Python 3.10 or newer on its PATH or in environment.python."
        )
    python = await _use_python(node, found.stdout.strip())
    if archive := await asyncio.to_thread(run.store.read, run.key(keys.REQUIREMENTS)):
        await put_bytes(node, archive, path := f"{node.folder}/{keys.REQUIREMENTS}")
        name = digest_of(image_id, base64.b64encode(archive).decode())
        request = {"archive": path, "folder": f"{node.tool_cache}/envs/{name}"}
        variables = run.job.environment.env | secrets
        uv = await uv_on(node)
        built = await ask(node, python, "build", BULK_SECONDS, **request, uv=uv, env=variables)
        if "problem" in built:
            raise GpuflowError(f"{node.name}: {redactor(secrets.values())(built['problem'])}")
        python = await _use_python(node, built["python"])
    return python


def _folders(run: Run, node: Node, rank: int) -> list[str]:
    """Return the folders to mount, each under the same path in the container."""
    store = run.store.location if node.is_controller and run.store.is_folder else None
    folders = list(
        filter(None, (node.folder, node.tool_cache, store, data_dir(run.job.data, rank)))
    )
    if wrong := [each for each in folders if ":" in each or "\n" in each]:
        raise GpuflowError(f"{node.name}: {wrong[0]} cannot be mounted, as it has a colon in it")
    return folders


async def _offer_gpus(node: Node, engine: str) -> bool:
    """Make sure that NVIDIA's container toolkit is there. Return whether the node has GPUs."""
    argv = ["sh", "-c", _GPU_STATE, "sh", engine]
    state = "" if node.role.gpus == 0 else (await node.run(argv)).stdout.strip()
    if state == "lacking" and node.role.may_install:
        await run_step(node, await read_facts(node), ("container-toolkit", engine.split()[-1]))
        state = (await node.run(argv)).stdout.strip()
    if state == "lacking":
        raise GpuflowError(
            f"{node.name}: {engine.split()[-1]} cannot use its GPUs. Install the NVIDIA Container "
            "Toolkit there, for podman with a CDI specification, or set target.gpus to 0."
        )
    return state == "ready"


async def _use_python(node: Node, inner: str) -> str:
    path = f"{node.folder}/container/python"
    lines = [
        "#!/bin/sh",
        f'[ -n "${{GPUFLOW_IN_CONTAINER:-}}" ] || exec {shlex.quote(enter_path(node))} "$0" "$@"',
        f'PATH={shlex.quote(posixpath.dirname(inner))}:$PATH exec {shlex.quote(inner)} "$@"\n',
    ]
    await _write(node, path, "\n".join(lines))
    return path


async def _write(node: Node, path: str, text: str) -> None:
    argv = ["sh", "-c", _WRITE, "sh", path]
    await run_checked(node, argv, "setting up its container", stdin=text.encode())
