"""Runs commands, scripts and the runner's archive on a node, and words their failures."""

from __future__ import annotations

import io
import json
import shlex
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from gpuflow import training
from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.store import Store
from gpuflow.infra.remote.node import BULK_SECONDS, COMMAND_SECONDS, MARKER, Completed, Node, Shell
from gpuflow.training.formats.files import is_out_of_space
from gpuflow.training.formats.launch import ARCHIVE

# The line that it prints tells a failure of the command from one of sudo.
_IS_ROOT = "gpuflow is root\n"
_AS_ROOT = """
set -- sh -c 'echo gpuflow is root >&2; PATH=$PATH:/usr/sbin:/sbin; exec "$@"' sh "$@"
[ "$(id -u)" = 0 ] && exec "$@"
exec sudo -n "$@"
"""
# Not `training`, which is a likely name in the user's own code.
_PACKAGE = "gpuflow_training"
_ROOT = Path(training.__file__).parent
# The runner ends its program with this, and the controller all of a run's processes.
END_PROCESSES = _ROOT / "runner/end_processes.sh"
# The controller builds a bare machine's environment with this, and the runner one on an image.
BUILD_ENV = _ROOT / "runner/build_env.sh"


async def run_checked(
    node: Node,
    argv: Sequence[str],
    doing: str,
    *,
    stdin: bytes = b"",
    timeout: float = COMMAND_SECONDS,
) -> str:
    result = await node.run(argv, stdin=stdin, timeout=timeout)
    if result.code:
        raise failure_of(node, doing, result)
    return result.stdout


def failure_of(node: Node, doing: str, result: Completed) -> GpuflowError:
    if is_out_of_space(result.stdout + result.stderr):
        return disk_full(node)
    if result.code < 0:
        return TryAgain(f"{node.name}: {doing} was ended by signal {-result.code}")
    return GpuflowError(f"{node.name}: {doing} failed (exit {result.code}):\n{result.last_lines()}")


def disk_full(node: Node, holding: str | None = None) -> GpuflowError:
    remedy = "" if holding or node.is_controller else ", or point target.folder at a larger disk"
    return GpuflowError(
        f"{node.name}: the disk that holds {holding or node.folder} is full. "
        f"Free some space{remedy}."
    )


def script(name: str) -> bytes:
    return files("gpuflow.infra").joinpath("scripts", name).read_bytes()


def with_variables(name: str, **variables: str) -> str:
    settings = "".join(f"{key}={shlex.quote(value)}\n" for key, value in variables.items())
    return settings + script(name).decode().partition("\n")[2]


def parse_facts(printed: str) -> dict[str, str]:
    pairs = (line.partition("=") for line in printed.splitlines())
    return {key: value.strip() for key, _, value in pairs}


def unmarked(argv: Sequence[str]) -> list[str]:
    """Wrap a command so that `end_processes` spares it."""
    return ["env", "-u", MARKER, *argv]


async def run_as_root(
    node: Node,
    argv: Sequence[str],
    purpose: str,
    *,
    stdin: bytes = b"",
    timeout: float = COMMAND_SECONDS,
) -> Completed:
    """Run a command as root, by sudo if needed.

    `end_processes` spares it, lest an install break.
    """
    result = await node.run(
        unmarked(["sh", "-c", _AS_ROOT, "sh", *argv]), stdin=stdin, timeout=timeout
    )
    if result.code > 0 and _IS_ROOT not in result.stderr:
        raise GpuflowError(
            f"{node.name}: gpuflow needs root to {purpose}, and has no sudo there "
            f"({result.last_lines(1)}). Give the user sudo with no password, or log in as root."
        )
    return replace(result, stderr=result.stderr.partition(_IS_ROOT)[2])


async def put_bytes(node: Node, content: bytes, remote: str) -> None:
    with tempfile.NamedTemporaryFile(prefix="gpuflow-") as file:
        file.write(content)
        file.flush()
        await node.put(Path(file.name), remote)


async def put_stored(node: Node, store: Store, key: str, remote: str) -> None:
    """Copy a file from the store to a node."""
    with ExitStack() as stack:
        path = await to_thread_shielded(stack.enter_context, store.fetched(key))
        if not path.exists():
            raise FileNotFoundError(f"{store.url(key)} is missing from the store")
        await node.put(path, remote)


async def remove(node: Node, *paths: str) -> None:
    await run_checked(node, ["rm", "-rf", "--", *paths], "removing files", timeout=BULK_SECONDS)


@cache
def runner_archive() -> bytes:
    """Return all of `training/` as one zip file that Python can run."""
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


def enter_path(node: Shell) -> str:
    """Return the path of the script that runs a command in the node's container."""
    return f"{node.folder}/container/enter"


async def put_runner(node: Node) -> None:
    await put_bytes(node, runner_archive(), runner_path(node))


async def ask(
    node: Node, python: str, command: str, timeout: float = COMMAND_SECONDS, /, **request: Any
) -> Any:
    argv, stdin = [python, runner_path(node), command], json.dumps(request).encode()
    answer = await run_checked(node, argv, f"the step `{command}`", stdin=stdin, timeout=timeout)
    return json.loads(answer.splitlines()[-1])
