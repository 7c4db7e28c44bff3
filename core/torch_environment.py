"""Brings torch and its kin to a controller that lacks them, in an environment of their own."""

from __future__ import annotations

import importlib
import os
import site
import subprocess
import sys
import time
from collections.abc import Collection, Iterable
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from gpuflow.core.errors import GpuflowError
from gpuflow.core.home import gpuflow_home
from gpuflow.core.progress import note
from gpuflow.core.units import duration, listed
from gpuflow.training.formats.files import digest_of

# By the modules' names. The extras `torch`, `llm` and `onnx` have the same.
OLDEST = {
    **{"torch": ">=2.6", "torchvision": ">=0.21", "timm": ">=1.0.15"},
    **{"transformers": ">=5.27,<6", "peft": ">=0.22", "bitsandbytes": ">=0.51"},
    **{"onnx": ">=1.24", "onnxruntime": ">=1.32", "onnxscript": ">=0.7"},
}
TORCH, ONNX = ("torch", "torchvision", "timm"), ("onnx", "onnxruntime", "onnxscript")
_REPORT_SECONDS = 30
# These are noted now, since `make_importable` changes them.
_INSTALLED = {name for name in OLDEST if find_spec(name)}
_OWN_PACKAGES = [each for each in sys.path if each.endswith("-packages")]


def text_modules(is_quantized: object) -> list[str]:
    """Return the modules that an hf: model needs."""
    return ["torch", "transformers", "peft", *(["bitsandbytes"] if is_quantized else [])]


def requirements_of(modules: Iterable[str]) -> list[str]:
    return [name + OLDEST.get(name, "") for name in modules]


def has_modules(modules: Collection[str]) -> bool:
    return _INSTALLED.issuperset(_wanted(modules))


def python_with(modules: Collection[str]) -> str:
    """Return an interpreter with these modules and all that this one has. That may be this one."""
    if has_modules(modules):
        return sys.executable
    return str(_built(gpuflow_home(), _wanted(modules)) / "bin/python")


def make_importable(modules: Collection[str] = TORCH) -> None:
    """Let this process import these modules."""
    if not has_modules(modules):
        (packages,) = _built(gpuflow_home(), _wanted(modules)).glob("lib/python*/site-packages")
        site.addsitedir(str(packages))
        importlib.invalidate_caches()


def _wanted(modules: Collection[str]) -> tuple[str, ...]:
    """Return what to install. All models but those of transformers share one environment."""
    known = {*modules, *(() if "transformers" in modules else TORCH)}
    return tuple(name for name in OLDEST if name in known)


@cache
def _built(home: Path, modules: tuple[str, ...]) -> Path:
    """Build the environment as a node does, on top of this one, unless it is there."""
    from uv import find_uv_bin

    wanted = {name: OLDEST[name] for name in modules}
    folder = home / "cache" / "torch" / digest_of(sys.prefix, sys.version, wanted)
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
    argv = ["sh", str(script), *requirements_of(modules)]
    names = listed([name for name in modules if name not in _INSTALLED])
    # macOS has no flock for the script to use.
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "installed").exists():
            note(f"Installing {names} into {folder}. This is done once, and may take minutes")
        _run_with_progress(argv, os.environ | variables, names)
    return folder / "venv"


def _run_with_progress(argv: list[str], variables: dict[str, str], names: str) -> None:
    began = time.monotonic()
    with subprocess.Popen(
        argv, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as build:
        while True:
            try:
                said = build.communicate(timeout=_REPORT_SECONDS)[0]
                break
            except subprocess.TimeoutExpired:
                note(f"Still installing {names}, after {duration(time.monotonic() - began)}")
    if build.returncode:
        last = "\n".join(said.strip().splitlines()[-15:])
        raise GpuflowError(
            f"{names} could not be installed:\n{last}\n"
            "Check the network, or install gpuflow with the extra for that: torch, llm or onnx."
        )
