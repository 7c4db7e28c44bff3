"""Implements a node on this machine."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.home import gpuflow_home
from gpuflow.core.units import duration
from gpuflow.infra.remote.node import COMMAND_SECONDS, MARKER, Completed, Node, Reader, Role, Writer
from gpuflow.infra.remote.processes import end_marked
from gpuflow.infra.remote.terminal import shell_code
from gpuflow.training.formats.files import copy_file


class LocalNode(Node):
    address = "127.0.0.1"
    interface = "lo0" if sys.platform == "darwin" else "lo"
    is_controller = True
    machine = "this machine"

    def __init__(self, folder: Path, role: Role) -> None:
        self.name, self.folder, self.role = folder.name, str(folder), role
        # The store is at hand, so shards are not kept beyond the run.
        self.shard_cache = str(folder / "shards")
        self.tool_cache = str(gpuflow_home() / "cache")

    async def run(
        self, argv: Sequence[str], *, stdin: bytes = b"", timeout: float = COMMAND_SECONDS
    ) -> Completed:
        try:
            process = await self._start(argv, stderr=asyncio.subprocess.PIPE)
        except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
            return Completed(127, "", f"{argv[0]}: {error.strerror}")
        try:
            out, err = await asyncio.wait_for(process.communicate(stdin), timeout)
        except BaseException as error:
            await _kill(process)
            if isinstance(error, TimeoutError):
                raise TryAgain(f"{self.name}: {argv[0]} took over {duration(timeout)}") from None
            raise
        assert process.returncode is not None
        return Completed.of(process.returncode, out, err)

    async def put(self, local: Path, remote: str) -> None:
        await to_thread_shielded(copy_file, local, Path(remote))

    async def get(self, remote: str, local: Path) -> None:
        await to_thread_shielded(copy_file, Path(remote), local)

    @asynccontextmanager
    async def stream(self, argv: Sequence[str]) -> AsyncIterator[tuple[Reader, Writer]]:
        # Through env, so that a program that is missing just ends, as it does over SSH.
        process = await self._start(["env", *argv], stderr=asyncio.subprocess.DEVNULL)
        assert process.stdout and process.stdin
        try:
            yield process.stdout, process.stdin
        finally:
            process.stdin.close()
            await _kill(process)

    @asynccontextmanager
    async def connect(self, port: int) -> AsyncIterator[tuple[Reader, Writer]]:
        reader, writer = await asyncio.open_connection("localhost", port)
        with closing(writer):
            yield reader, writer

    async def interact(self, argv: Sequence[str]) -> int:
        # The terminal sends Ctrl-C to this process too, until the shell has a group of its own.
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, lambda: None)
        variables = {**os.environ, MARKER: self.folder}
        return shell_code(await (await asyncio.create_subprocess_exec(*argv, env=variables)).wait())

    async def end_processes(self) -> None:
        await to_thread_shielded(end_marked, Path(self.folder))

    async def reboot(self) -> None:
        raise GpuflowError("gpuflow never reboots the machine that it runs on")

    async def _start(self, argv: Sequence[str], stderr: int) -> asyncio.subprocess.Process:
        return await asyncio.create_subprocess_exec(
            *argv,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=stderr,
            env={**os.environ, MARKER: self.folder},
            # Ctrl-C is for the controller, which then ends things in order.
            start_new_session=True,
        )


async def _kill(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    # Not wait(), which never returns while output is left unread.
    await process.communicate()
