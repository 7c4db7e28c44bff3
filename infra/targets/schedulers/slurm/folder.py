"""Uses a folder on the login node as a store. Call it from threads, never from the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from gpuflow.core.errors import GpuflowError
from gpuflow.core.home import scratch_folder
from gpuflow.core.store import Store
from gpuflow.infra.remote.commands import put_bytes, remove, run_checked
from gpuflow.infra.remote.node import BULK_SECONDS, Node
from gpuflow.infra.targets.schedulers.slurm.login import Login
from gpuflow.training.formats.files import PARTIAL_SUFFIX

_Result = TypeVar("_Result")
_FIND = '[ ! -d "$1" ] || exec find "$@"'


class RemoteFolder(Store):
    poll_seconds = 2.0

    def __init__(self, login: Login, location: str, loop: asyncio.AbstractEventLoop) -> None:
        self.location, self._login, self._loop = location, login, loop

    def read(self, key: str) -> bytes | None:
        with self.fetched(key) as path:
            return path.read_bytes() if path.exists() else None

    def write(self, key: str, data: bytes) -> None:
        self._wait(lambda node: put_bytes(node, data, self.url(key)))

    def create(self, key: str, data: bytes) -> bool:
        raise GpuflowError(f"{self.location} is only a copy, and takes no lease")

    def create_from(self, path: Path, key: str) -> bool:
        raise GpuflowError(f"{self.location} is only a copy, and has no exclusive writes")

    def upload(self, path: Path, key: str) -> None:
        self._wait(lambda node: node.put(path, self.url(key)))

    @contextmanager
    def fetched(self, key: str) -> Iterator[Path]:
        with scratch_folder() as folder:
            with suppress(FileNotFoundError):
                self._wait(lambda node: node.get(self.url(key), folder / "file"))
            yield folder / "file"

    def children(self, prefix: str) -> list[str]:
        return sorted(self._find(prefix, "-mindepth", "1", "-maxdepth", "1"))

    def sizes(self, prefix: str) -> dict[str, int]:
        return self._find(prefix, "-type", "f")

    def delete(self, key: str) -> None:
        self._wait(lambda node: remove(node, self.url(key)))

    def _find(self, prefix: str, *tests: str) -> dict[str, int]:
        # A file may be renamed meanwhile.
        tests = "-ignore_readdir_race", *tests, "!", "-name", f"*{PARTIAL_SUFFIX}"
        argv = ["sh", "-c", _FIND, "sh", self.url(prefix), *tests, "-printf", r"\0%s %P"]
        listed = self._wait(
            lambda node: run_checked(node, argv, "listing files", timeout=BULK_SECONDS)
        )
        entries = (each.partition(" ") for each in listed.split("\0")[1:])
        return {name: int(size) for size, _, name in entries}

    def _wait(self, work: Callable[[Node], Coroutine[Any, Any, _Result]]) -> _Result:
        async def on_login() -> _Result:
            return await work(await self._login.reach())

        return asyncio.run_coroutine_threadsafe(on_login(), self._loop).result()
