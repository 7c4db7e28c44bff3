"""Readies a replica: its Python, its GPUs, the user's code, its data and its checkpoint."""

from __future__ import annotations

import json
import os
import posixpath
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..agent.cache import lacking
from ..agent.machine import visible_gpus
from ..agent.saves import adopt
from ..agent.unpack import unpack_code, unpack_files
from ..formats.checkpoint_store import StoredCheckpoint
from ..formats.commits import files_for_ranks, files_for_script, heir_of
from ..formats.launch import AGENT, Launch, Role
from ..formats.spec import CHAMPION, REQUIREMENTS_POINTER, RESTORE
from .exchange import Exchange
from .failure import Failure

_TRANSFERS = 8
_OLDEST_TORCH = (2, 6)
_TORCH_VERSION = "from importlib.metadata import version; print(version('torch'))"


def build_python(exchange: Exchange, launch: Launch, folder: Path, env: dict[str, str]) -> str:
    """The platform's own or, for requirements, an environment on top of that."""
    if not launch.requirements:
        return sys.executable
    venv.create(folder / "venv", symlinks=True)
    (packages,) = (folder / "venv" / "lib").glob("python*/site-packages")
    theirs = [path for path in sys.path if path.endswith("-packages")] or site.getsitepackages()
    (packages / "platform.pth").write_text("\n".join(theirs) + "\n")
    with zipfile.ZipFile(exchange.url(exchange.of_run("requirements.zip"))) as archive:
        archive.extractall(folder / "requirements")
        beside = posixpath.dirname(archive.read(REQUIREMENTS_POINTER).decode())
    python = str(folder / "venv" / "bin" / "python")
    argv = [python, "-m", "pip", "install", "--quiet", "--no-input", *launch.requirements]
    _run(argv, "The Python environment could not be built", env, folder / "requirements" / beside)
    return python


def check_machine(launch: Launch, role: Role, python: str, folder: Path) -> list[dict[str, str]]:
    """Returns the GPUs to use, each of which has multiplied matrices if there is a torch."""
    request = json.dumps({"folder": str(folder), "modules": ["torch", *launch.modules]})
    agent = [python, str(folder / AGENT)]
    missing = json.loads(_run([*agent, "describe"], "Its Python fails", given=request))["missing"]
    if lacks := [name for name in launch.modules if name in missing]:
        raise Failure(
            f"{python} lacks {', '.join(lacks)}. Choose an image or runtime that has that, or "
            "list it in environment.requirements."
        )
    if not launch.is_script:
        version = _run([python, "-c", _TORCH_VERSION], "Its torch has no version")
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
            raise Failure(f"Its torch is {version}. Choose an image or runtime with 2.6 or newer.")
    if not role.gpus:
        return []
    found = visible_gpus()
    gpus: list[dict[str, str]] = found["gpus"][: role.gpus]
    if len(gpus) < role.gpus:
        why = f" ({found['problem']})" if found["problem"] else ""
        raise Failure(f"It has {len(gpus)} of the {role.gpus} GPUs that the job asks for{why}.")
    if "torch" not in missing:
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpu["uuid"] for gpu in gpus)}
        problem = "nvidia-smi lists its GPUs, but CUDA fails"
        if len(json.loads(_run([*agent, "check-gpus"], problem, visible, given="{}"))) < role.gpus:
            raise Failure(f"{problem}: torch does not see them all.")
    return gpus


def fetch_inputs(exchange: Exchange, role: Role, folder: Path) -> None:
    for name in ("output", "checkpoint", "data"):
        (folder / name).mkdir(exist_ok=True)
    if Path(code := exchange.url(exchange.of_run("code.zip"))).exists():
        unpack_code(code, str(folder / "code"))
    _download(exchange, {f"shards/{name}": folder / "shards" / name for name in role.shards})
    if damaged := lacking(str(folder / "shards"), role.shards):
        raise Failure(
            f"The shard {exchange.url(f'shards/{damaged[0]}')} is damaged. Delete it, and resume."
        )
    if role.parts is not None:
        unpack_files(str(folder / "shards"), role.parts, str(folder / "data"))


def fetch_champion(exchange: Exchange, launch: Launch, folder: Path) -> None:
    if launch.champion:
        source = exchange.url(launch.champion)
        shutil.copytree(source, folder / CHAMPION, copy_function=shutil.copyfile)


def restore(
    exchange: Exchange,
    launch: Launch,
    number: int,
    generation: StoredCheckpoint | None,
    attempt: Path,
) -> dict[str, Any]:
    """Returns what the trainer's spec has to say of it."""
    folder, files = attempt.parent, generation.checkpoint.files if generation else []
    if launch.is_script:
        wanted, into = files_for_script(files, number), folder / "checkpoint"
    elif generation:
        wanted = files_for_ranks(generation.checkpoint, launch.ranks(number), launch.world_size)
        into = attempt / RESTORE
    elif launch.pretrained and number == 0:
        exchange.download(launch.pretrained, folder / "pretrained")
    if generation:
        _download(exchange, {generation.key(file): into / file.path for file in wanted})
    if launch.is_script:
        own = [file.path for file in wanted if heir_of(file, len(launch.roles)) == number]
        adopt(str(attempt), str(into), own)
    return {"restored_ranks": len(files), "hands_over_saves": True}


def _download(exchange: Exchange, files: dict[str, Path]) -> None:
    with ThreadPoolExecutor(_TRANSFERS) as pool:
        list(pool.map(exchange.download, files, files.values()))


def _run(
    argv: list[str],
    problem: str,
    env: dict[str, str] | None = None,
    cwd: Path | None = None,
    given: str = "",
) -> str:
    """Returns the last line that it prints."""
    variables = {**os.environ, **(env or {})}
    done = subprocess.run(argv, input=given, env=variables, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise Failure("\n".join([f"{problem}:", *(done.stdout + done.stderr).splitlines()[-15:]]))
    return done.stdout.strip().rpartition("\n")[2]
