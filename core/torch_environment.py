"""Brings torch to a controller that was installed without it, in an environment of its own."""

from __future__ import annotations

import importlib
import os
import site
import subprocess
import sys
import time
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from gpuflow.core.errors import GpuflowError
from gpuflow.core.home import gpuflow_home
from gpuflow.core.progress import note
from gpuflow.core.units import duration
from gpuflow.training.formats.files import digest_of

# The extra `torch` has the same.
REQUIREMENTS = {"torch": ">=2.6", "torchvision": ">=0.21", "timm": ">=1.0.15"}
_REPORT_SECONDS = 30
# These are noted now, since `make_torch_importable` changes them.
HAS_TORCH = all(map(find_spec, REQUIREMENTS))
_OWN_PACKAGES = [each for each in sys.path if each.endswith("-packages")]


def torch_python() -> str:
    """Return an interpreter with torch and all that this one has. That may be this one."""
    return sys.executable if HAS_TORCH else str(_built(gpuflow_home()) / "bin/python")


def make_torch_importable() -> None:
    """Let this process import torch, torchvision and timm."""
    if not HAS_TORCH:
        (packages,) = _built(gpuflow_home()).glob("lib/python*/site-packages")
        site.addsitedir(str(packages))
        importlib.invalidate_caches()


@cache
def _built(home: Path) -> Path:
    """Build the environment as a node does, on top of this one, unless it is there."""
    from uv import find_uv_bin

    folder = home / "cache" / "torch" / digest_of(sys.prefix, sys.version, REQUIREMENTS)
    folder.mkdir(parents=True, exist_ok=True)
    variables = {
        "GPUFLOW_UV": find_uv_bin(),
        "GPUFLOW_ENV": str(folder),
        "GPUFLOW_BASE_PYTHON": sys.executable,
        "GPUFLOW_BASE_PACKAGES": "\n".join(_OWN_PACKAGES),
        "GPUFLOW_REQUIREMENTS": "",
        # With no NVIDIA driver, this is the far smaller build for the CPU.
        "GPUFLOW_TORCH_BACKEND": "auto",
    }
    script = files("gpuflow.training") / "runner" / "build_env.sh"
    argv = ["sh", str(script), *(name + floor for name, floor in REQUIREMENTS.items())]
    # macOS has no flock for the script to use.
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "installed").exists():
            note(f"Installing torch into {folder}. This is done once, and may take some minutes")
        _run_with_progress(argv, os.environ | variables)
    return folder / "venv"


def _run_with_progress(argv: list[str], variables: dict[str, str]) -> None:
    began = time.monotonic()
    with subprocess.Popen(
        argv, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as build:
        while True:
            try:
                said = build.communicate(timeout=_REPORT_SECONDS)[0]
                break
            except subprocess.TimeoutExpired:
                note(f"Still installing torch, after {duration(time.monotonic() - began)}")
    if build.returncode:
        last = "\n".join(said.strip().splitlines()[-15:])
        raise GpuflowError(
            f"torch could not be installed:\n{last}\n"
            "Check the network, or install gpuflow with its torch extra, gpuflow[torch]."
        )
