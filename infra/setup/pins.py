"""Gives all of a run's machines the versions of packages that its first one has got.

Requirements often leave versions open, and a replacement or a resume may come days later.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable

from gpuflow.core.errors import GpuflowError
from gpuflow.core.progress import note
from gpuflow.core.run.run import Run
from gpuflow.core.store import keys
from gpuflow.infra.remote.commands import run_checked
from gpuflow.infra.remote.node import Node
from gpuflow.training.formats.files import digest_of

# Not the lines that name a path or a URL, which may hold a password.
_PIN = re.compile(r"^([\w.-]+)==(\S+)$", re.MULTILINE)


class CannotInstall(GpuflowError):
    """The installer has failed, and neither the network nor the disk is the cause."""


async def build_pinned(
    run: Run, node: Node, name: str, build: Callable[[str, str], Awaitable[None]]
) -> str:
    """Have the environment of this name built with the run's pins, and return its folder.

    `build` takes a folder and the pins. It leaves a working environment as it is.
    """
    key, usual = run.key(keys.pins(name)), f"{node.tool_cache}/envs/{name}"
    pins = (await asyncio.to_thread(run.store.read, key) or b"").decode()
    try:
        await build(usual, pins)
        own = await _installed(node, usual)
        pins = pins or await asyncio.to_thread(_store_first, run, key, own)
        if _agree(own, pins):
            return usual
        note(f"{node.name}: changing to the versions that the run's first machine has got")
        # Beside the usual one, which another run may be using.
        await build(pinned := f"{usual}-{digest_of(pins)}", pins)
        return pinned
    except CannotInstall as error:
        if not pins:
            raise
        await build(usual, "")
        note(f"Warning: {node.name} cannot have the versions that the run began with. {error}")
        return usual


async def fits_pins(run: Run, node: Node, python: str) -> bool:
    """Return whether the Python that an earlier run has left on a node has this run's versions.

    If this run has no pins yet, it takes those.
    """
    environments = re.escape(f"{node.tool_cache}/envs")
    built = re.fullmatch(rf"({environments}/(\w+)(?:-\w+)?)/venv/bin/python", python)
    if not built:
        return True
    folder, name = built.groups()
    own = await _installed(node, folder)
    pins = await asyncio.to_thread(_store_first, run, run.key(keys.pins(name)), own)
    return _agree(own, pins)


def _agree(versions: dict[str, str], pins: str) -> bool:
    return all(versions.get(package, version) == version for package, version in _PIN.findall(pins))


async def _installed(node: Node, folder: str) -> dict[str, str]:
    listing = await run_checked(node, ["cat", f"{folder}/installed"], "listing the packages")
    return dict(_PIN.findall(listing))


def _store_first(run: Run, key: str, versions: dict[str, str]) -> str:
    """Store these versions, unless another node has been faster. Return those that hold."""
    pins = "".join(f"{package}=={version}\n" for package, version in versions.items())
    return pins if run.store.create(key, pins.encode()) else (run.store.read(key) or b"").decode()
