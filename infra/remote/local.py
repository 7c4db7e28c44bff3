"""A node on this machine."""

from __future__ import annotations

import asyncio
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuflow.core.concurrency import to_the_end
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.home import gpuflow_home
from gpuflow.core.units import duration
from gpuflow.infra.remote.node import COMMAND_SECONDS, MARKER, READ_BYTES, Completed, Role
from gpuflow.infra.remote.processes import end_marked
from gpuflow.training.formats.files import replacing


class LocalNode:
    address = "127.0.0.1"
    interface = "lo0" if sys.platform == "darwin" else "lo"
    is_controller = True
    machine = "this machine"
    cloud_id: str | None = None
    public_address: str | None = None

    def __init__(self, folder: Path, role: Role) -> None:
        self.name, self.folder, self.role = folder.name, str(folder), role
        # The store is at hand, so shards are not kept beyond the run.
        self.shard_cache = str(folder / "shards")
        self.tool_cache = str(gpuflow_home() / "cache")

    async def run(
        self, argv: Sequence[str], *, stdin: bytes = b"", timeout: float = COMMAND_SECONDS
    ) -> Completed:
        try:
            process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                env={**os.environ, MARKER: self.folder},
                # Ctrl-C is for the controller, which then ends things in order.
                start_new_session=True,
            )
        except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
            return Completed(127, "", f"{argv[0]}: {error.strerror}")
        try:
            out, err = await asyncio.wait_for(process.communicate(stdin), timeout)
        except BaseException as error:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
            if isinstance(error, TimeoutError):
                raise TryAgain(f"{self.name}: {argv[0]} took over {duration(timeout)}") from None
            raise
        assert process.returncode is not None
        return Completed(
            process.returncode, *(text.decode(errors="replace") for text in (out, err))
        )

    async def put(self, local: Path, remote: str) -> None:
        await to_the_end(_copy, local, Path(remote))

    async def get(self, remote: str, local: Path) -> None:
        await to_the_end(_copy, Path(remote), local)

    async def read(self, remote: str, offset: int) -> bytes:
        try:
            with Path(remote).open("rb") as file:
                return os.pread(file.fileno(), READ_BYTES, offset)
        except FileNotFoundError:
            return b""

    async def end_processes(self) -> None:
        await to_the_end(end_marked, Path(self.folder))

    async def reboot(self) -> None:
        raise GpuflowError("gpuflow never reboots the machine that it runs on")


def _copy(source: Path, target: Path) -> None:
    with replacing(target, durable=False) as scratch:
        shutil.copyfile(source, scratch)
