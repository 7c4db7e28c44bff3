"""Checks a node's GPUs, and builds an environment on top of an image's or a platform's."""

from __future__ import annotations

import fcntl
import json
import os
import posixpath
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path
from typing import Any

from ..formats.launch import Launch
from ..formats.spec import REQUIREMENTS_POINTER
from ..formats.storage import Storage
from .diagnosis import Failure
from .machine import visible_gpus

_OLDEST_TORCH = (2, 6)
_CUDA_REMEDIES = {
    "rror 802": "On a machine with NVSwitch this means that NVIDIA Fabric Manager is not running. "
    "See `systemctl status nvidia-fabricmanager`; its version must equal the driver's.",
    "no kernel image": "This torch build has no code for that GPU. Pin one that has.",
    "too old": "This torch build needs a newer driver. Upgrade that, or pin an older torch.",
    "not compiled with CUDA": "This torch is a CPU build. Install one with CUDA.",
}
_CHECK_SECONDS = 600
_PYTHON = "venv/bin/python"
_TORCH_VERSION = "from importlib.metadata import version; print(version('torch'))"


def build_python(store: Storage, launch: Launch, folder: Path, env: dict[str, str]) -> str:
    """The platform's own or, for requirements, an environment on top of that."""
    if not launch.keys.requirements or not launch.pip_arguments:
        return sys.executable
    store.download(launch.keys.requirements, archive := folder / "requirements.zip")
    return _build_on_top(archive, folder, launch.pip_arguments, env)


def build_once(
    archive: str, folder: str, arguments: list[str], env: dict[str, str]
) -> dict[str, str]:
    """For a container. The folder outlives it, and other nodes may want the same one."""
    (top := Path(folder)).mkdir(parents=True, exist_ok=True)
    with (top / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        top.touch()
        try:
            if not (top / "installed").exists():
                _build_on_top(Path(archive), top, arguments, env)
                (top / "installed").touch()
        except Failure as failure:
            return {"problem": str(failure)}
    return {"python": str(top / _PYTHON)}


def _build_on_top(archive: Path, folder: Path, arguments: list[str], env: dict[str, str]) -> str:
    venv.create(folder / "venv", symlinks=True, clear=True)
    (packages,) = (folder / "venv" / "lib").glob("python*/site-packages")
    theirs = [path for path in sys.path if path.endswith("-packages")] or site.getsitepackages()
    (packages / "platform.pth").write_text("\n".join(theirs) + "\n")
    with zipfile.ZipFile(archive) as members:
        members.extractall(folder / "requirements")
        beside = posixpath.dirname(members.read(REQUIREMENTS_POINTER).decode())
    argv = [str(folder / _PYTHON), "-m", "pip", "install", "--quiet", "--no-input", *arguments]
    if arguments:
        problem = "The Python environment could not be built"
        _run(argv, problem, env, cwd=folder / "requirements" / beside)
    return argv[0]


def check_node(launch: Launch, runner: list[str], wanted: int) -> list[dict[str, str]]:
    """Returns the GPUs to use, each of which has multiplied matrices if there is a torch."""
    python, request = runner[0], json.dumps({"folder": ".", "modules": ["torch", *launch.modules]})
    missing = json.loads(_run([*runner, "describe"], "Its Python fails", input=request))["missing"]
    if lacks := [name for name in launch.modules if name in missing]:
        raise Failure(
            f"{python} lacks {', '.join(lacks)}. Choose an image or runtime that has that, or "
            "list it in environment.requirements."
        )
    if launch.trainer:
        version = _run([python, "-c", _TORCH_VERSION], "Its torch has no version")
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
            raise Failure(f"Its torch is {version}. Choose an image or runtime with 2.6 or newer.")
    if not wanted:
        return []
    found = visible_gpus()
    gpus: list[dict[str, str]] = found["gpus"][:wanted]
    if len(gpus) < wanted:
        why = f" ({found['problem']})" if found["problem"] else ""
        raise Failure(f"It has {len(gpus)} of the {wanted} GPUs that the job asks for{why}.")
    if "torch" not in missing:
        check_gpus(runner, [gpu["uuid"] for gpu in gpus])
    return gpus


def check_gpus(runner: list[str], gpus: list[str]) -> None:
    """Each has to multiply matrices."""
    problem, visible = "nvidia-smi lists its GPUs, but CUDA fails", ",".join(gpus)
    try:
        said = _run(
            [*runner, "check-gpus"],
            problem,
            {"CUDA_VISIBLE_DEVICES": visible},
            input="{}",
            timeout=_CHECK_SECONDS,
        )
        if (usable := len(json.loads(said))) != len(gpus):
            raise Failure(f"{problem}: torch sees {usable} of {len(gpus)}.")
    except Failure as failure:
        remedies = [remedy for sign, remedy in _CUDA_REMEDIES.items() if sign in str(failure)]
        remedies.append("Repair the driver, or set target.gpus to 0 to use the CPU.")
        raise Failure(f"{failure}\n{remedies[0]}") from None


def _run(argv: list[str], problem: str, env: dict[str, str] | None = None, **options: Any) -> str:
    """Returns the last line that it prints."""
    variables, options = {**os.environ, **(env or {})}, {"input": "", **options}
    try:
        done = subprocess.run(argv, env=variables, capture_output=True, text=True, **options)
    except subprocess.TimeoutExpired as late:
        raise Failure(f"{problem}: it has not finished in {late.timeout} seconds.") from None
    if done.returncode:
        raise Failure("\n".join([f"{problem}:", *(done.stdout + done.stderr).splitlines()[-15:]]))
    return str(done.stdout).strip().rpartition("\n")[2]
