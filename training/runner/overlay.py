"""Makes a virtual environment on top of the job's, for what `environment.setup` installs.

The job's own may serve other jobs and nodes, or be the user's, and so must not change.
"""

from __future__ import annotations

import json
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from .environment import last_line_of

_DESCRIBE = """
import glob, json, os, sys, sysconfig
sites = [each for each in sys.path if each.endswith("-packages") and os.path.isdir(each)]
print(json.dumps({
    "python": sys.executable,
    "programs": sysconfig.get_path("scripts"),
    "sites": sites,
    "packages": sorted(os.path.basename(p) for s in sites for p in glob.glob(s + "/*.*-info")),
    "pip": glob.glob(sysconfig.get_path("stdlib") + "/ensurepip/_bundled/pip-*.whl"),
}))
"""


def describe_environment(python: str) -> dict[str, Any]:
    return dict(json.loads(last_line_of([python, "-c", _DESCRIBE], "Its Python fails")))


def make_overlay(base: dict[str, Any], folder: Path) -> None:
    """Make an environment with all that the described one has, and with its programs and pip."""
    argv = [base["python"], "-m", "venv", "--without-pip", str(folder)]
    last_line_of(argv, "The environment for environment.setup could not be made")
    lines = [f"import site; site.addsitedir({each!r})" for each in base["sites"]]
    (packages_of(folder) / "gpuflow-base.pth").write_text("\n".join([*lines, *base["pip"], ""]))
    commands = dict.fromkeys(("pip", "pip3"), "-m pip")
    for program in Path(base["programs"]).glob("*"):
        # Under its own Python, a launcher such as torchrun would not see the new packages.
        with suppress(OSError), program.open("rb") as file:
            if (head := file.read(512)).startswith(b"#!/") and _is_python(head):
                commands.setdefault(program.name, shlex.quote(str(program)))
    for name, arguments in commands.items():
        if not os.path.lexists(path := folder / "bin" / name):
            python = shlex.quote(python_of(folder))
            path.write_text(f'#!/bin/sh\nexec {python} {arguments} "$@"\n')
            path.chmod(0o755)


def python_of(folder: Path) -> str:
    return str(folder / "bin/python")


def packages_of(folder: Path) -> Path:
    return next(folder.glob("lib/python*/site-packages"))


def _is_python(head: bytes) -> bool:
    """Return whether a script's first lines name Python, as pip and uv write them."""
    first, _, rest = head.partition(b"\n")
    return b"python" in first or rest.startswith(b"'''exec'")
