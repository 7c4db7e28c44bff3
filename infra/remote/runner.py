"""The runner's archive, and the short requests that it answers on a node."""

from __future__ import annotations

import io
import json
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

from gpuflow import training
from gpuflow.infra.remote.commands import put_bytes, run_checked
from gpuflow.infra.remote.node import COMMAND_SECONDS, Node
from gpuflow.training.formats.launch import ARCHIVE

# Not `training`, which is a likely name in the user's own code.
_PACKAGE = "gpuflow_training"
_ROOT = Path(training.__file__).parent
# The runner ends its program with this, and the controller all of a run's processes.
END_PROCESSES = _ROOT / "runner/end_processes.sh"


@cache
def runner_archive() -> bytes:
    """All of `training/`, as one file that Python can run."""
    buffer = io.BytesIO()
    members = {"__main__.py": f"from {_PACKAGE}.runner.main import main\n\nmain()\n"}
    for path in sorted([*_ROOT.rglob("*.py"), *_ROOT.rglob("*.sh")]):
        members[f"{_PACKAGE}/{path.relative_to(_ROOT).as_posix()}"] = path.read_text("utf-8")
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, source in members.items():
            archive.writestr(zipfile.ZipInfo(name), source, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def runner_path(node: Node) -> str:
    return f"{node.folder}/{ARCHIVE}"


async def put_runner(node: Node) -> None:
    await put_bytes(node, runner_archive(), runner_path(node))


async def ask(
    node: Node, python: str, command: str, timeout: float = COMMAND_SECONDS, /, **request: Any
) -> Any:
    argv, stdin = [python, runner_path(node), command], json.dumps(request).encode()
    answer = await run_checked(node, argv, f"the step `{command}`", stdin=stdin, timeout=timeout)
    return json.loads(answer.splitlines()[-1])
