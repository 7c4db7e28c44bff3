"""Checks a node's GPUs, and builds an environment on top of an image's or a platform's."""

from __future__ import annotations

import ast
import json
import os
import pkgutil
import shutil
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..formats.launch import Launch
from ..formats.spec import REQUIREMENTS_POINTER
from ..formats.storage import Storage
from .diagnosis import Failure
from .machine import visible_gpus

_OLDEST_TORCH = (2, 6)
_OTHER_BUILD = "as with UV_TORCH_BACKEND in environment.env: cu126 up to Hopper, else cu130."
_CUDA_REMEDIES = {
    "rror 802": "On a machine with NVSwitch this means that NVIDIA Fabric Manager is not running. "
    "See `systemctl status nvidia-fabricmanager`; its version must equal the driver's.",
    "no kernel image": f"This torch build has no code for that GPU. Choose one, {_OTHER_BUILD}",
    "too old": f"This torch build needs a newer driver. Choose another build, {_OTHER_BUILD}",
    "not compiled with CUDA": "This torch is a CPU build. Install one with CUDA.",
}
_CHECK_SECONDS = 600
_PYTHON = "venv/bin/python"
# Images and jobs name their package mirrors to pip. These are uv's variables for the same.
_PIP_SETTINGS = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
}
_TORCH_VERSION = "from importlib.metadata import version; print(version('torch'))"


def build_python(store: Storage, launch: Launch, folder: Path, env: dict[str, str]) -> str:
    """Return the platform's own Python or, for requirements, that of an environment on top."""
    if not launch.keys.requirements or not launch.builds_environment:
        return sys.executable
    store.download(launch.keys.requirements, archive := folder / "requirements.zip")
    if launch.keys.uv:
        store.download(launch.keys.uv, folder / "uv")
    return _build_on_top(archive, folder / "env", folder / "uv", env)


def build_in_container(archive: str, folder: str, uv: str, env: dict[str, str]) -> dict[str, str]:
    try:
        return {"python": _build_on_top(Path(archive), Path(folder), Path(uv), env)}
    except Failure as failure:
        return {"problem": str(failure)}


def _build_on_top(archive: Path, folder: Path, uv: Path, env: dict[str, str]) -> str:
    with zipfile.ZipFile(archive) as members:
        requirements = members.read(REQUIREMENTS_POINTER).decode()
    pip = _pip_settings(env)
    settings = {
        **{ours: pip[theirs] for theirs, ours in _PIP_SETTINGS.items() if theirs in pip},
        **env,
        "GPUFLOW_UV": _working_uv(uv, archive.parent, env),
        "GPUFLOW_ENV": str(folder),
        "GPUFLOW_ARCHIVE": str(archive),
        "GPUFLOW_REQUIREMENTS": requirements,
        "GPUFLOW_BASE_PYTHON": sys.executable,
        "GPUFLOW_BASE_PACKAGES": "\n".join(each for each in sys.path if each.endswith("-packages")),
    }
    options = ["--no-index"] if pip.get("no-index", "").lower() in ("1", "true", "yes") else []
    script = (pkgutil.get_data(__package__, "build_env.sh") or b"").decode()
    problem = "The Python environment could not be built"
    last_line_of(["sh", "-s", "--", *options], problem, settings, input=script)
    return str(folder / _PYTHON)


def _pip_settings(env: dict[str, str]) -> dict[str, str]:
    """Return what pip's files and variables say, in the form that uv's variables take."""
    argv = [sys.executable, "-m", "pip", "config", "list"]
    listed = subprocess.run(argv, env=os.environ | env, capture_output=True, text=True).stdout
    pairs = (line.partition("=") for line in listed.splitlines())
    given = {name.rpartition(".")[2]: ast.literal_eval(value) for name, _, value in pairs}
    for name, value in (os.environ | env).items():
        if name.startswith("PIP_"):
            given[name[4:].lower().replace("_", "-")] = value
    return {
        name: ("," if name == "find-links" else " ").join(value.split())
        for name, value in given.items()
    }


def _working_uv(sent: Path, folder: Path, env: dict[str, str]) -> str:
    """Return the controller's uv if it runs here, or else the image's, or else install one."""
    with suppress(OSError, Failure):
        sent.chmod(0o755)
        last_line_of([str(sent), "--version"], "It is for another system")
        return str(sent)
    if found := shutil.which("uv"):
        return found
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-input", "--upgrade"]
    problem = "It lacks uv, which builds its environment. Add uv to the image, since pip fails"
    last_line_of([*pip, "--target", str(folder / "tools"), "uv>=0.9"], problem, env)
    return str(folder / "tools/bin/uv")


def check_node(launch: Launch, runner: list[str], wanted: int) -> list[dict[str, str]]:
    """Check the node's packages and GPUs, and return the GPUs to use."""
    python, request = runner[0], json.dumps({"folder": ".", "modules": ["torch", *launch.modules]})
    missing = json.loads(last_line_of([*runner, "describe"], "Its Python fails", input=request))[
        "missing"
    ]
    if lacks := [name for name in launch.modules if name in missing]:
        raise Failure(
            f"{python} lacks {', '.join(lacks)}. Choose an image or runtime that has that, or "
            "list it in environment.requirements."
        )
    if launch.trainer:
        version = last_line_of([python, "-c", _TORCH_VERSION], "Its torch has no version")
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
    """Raise unless each GPU can multiply matrices."""
    problem, visible = "nvidia-smi lists its GPUs, but CUDA fails", ",".join(gpus)
    try:
        said = last_line_of(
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


def last_line_of(
    argv: list[str], problem: str, env: dict[str, str] | None = None, **options: Any
) -> str:
    """Run a program, and return the last line that it prints."""
    variables, options = {**os.environ, **(env or {})}, {"input": "", **options}
    try:
        done = subprocess.run(argv, env=variables, capture_output=True, text=True, **options)
    except subprocess.TimeoutExpired as late:
        raise Failure(f"{problem}: it has not finished in {late.timeout} seconds.") from None
    if done.returncode:
        raise Failure("\n".join([f"{problem}:", *(done.stdout + done.stderr).splitlines()[-15:]]))
    return str(done.stdout).strip().rpartition("\n")[2]
