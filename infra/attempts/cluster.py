"""A run together with its nodes: what every stage works on."""

from __future__ import annotations

import asyncio
import io
import json
import zipfile
from collections.abc import AsyncIterator, Coroutine
from contextlib import ExitStack, asynccontextmanager
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from gpuflow import training
from gpuflow.core.concurrency import BackgroundLoop, alongside
from gpuflow.core.home import scratch_folder
from gpuflow.core.run.run import Run, target_in_use
from gpuflow.infra.remote.commands import run_checked
from gpuflow.infra.remote.node import COMMAND_SECONDS, Node
from gpuflow.infra.targets.registry import target_of

_Result = TypeVar("_Result")
# Not `training`, which is a likely name in the user's own code.
_SHIPPED_NAME = "gpuflow_training"
_WATCH_SECONDS = 30.0


@dataclass(frozen=True)
class Setup:
    """How a node runs the job's processes."""

    python: str
    search_path: str
    cores: int
    has_torch: bool
    # The UUIDs of its GPUs. With none, it runs one process on the CPU.
    gpus: list[str] = field(default_factory=list)

    @property
    def processes(self) -> int:
        return len(self.gpus) or 1


class Cluster:
    def __init__(self, run: Run, secrets: dict[str, str] | None = None) -> None:
        self.run, self.secrets = run, secrets or {}
        self.target = target_of(run.record, run.store, self)
        self.nodes: list[Node] = []
        self.has_had_nodes = False
        # Set when a resume finds the last owner's training alive, or finished and uncollected.
        self.is_underway = False
        self._loop = BackgroundLoop()

    def wait(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Do a stage's work, which ends early if a node, the lease or the budget is lost."""

        def check() -> None:
            self.run.lease.raise_if_lost()
            self.run.budget.raise_if_over()

        return self._loop.wait(alongside(work, self._watch_nodes()), check)

    def wait_regardless(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """For teardown, which only a new owner may cut short."""
        return self._loop.wait(work, check=self.run.lease.raise_if_lost)

    def choose_target(self, choice: int) -> None:
        record = self.run.record
        record.choice = choice
        record.target = target_in_use(record).kind
        record.job_id, record.links = None, {}
        self.target.close()
        self.target = target_of(record, self.run.store, self)

    async def _watch_nodes(self) -> NoReturn:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if self.nodes:
                await self.target.check(after_failure=False)

    def close(self) -> None:
        self._loop.close(last=self.target.close)

    def setup(self, node: Node) -> Setup:
        return Setup(**self.run.record.setups[node.name])

    def set_up(self, node: Node, setup: Setup) -> None:
        self.run.record.setups[node.name] = asdict(setup)

    def ranks(self, node: Node) -> range:
        before = self.nodes[: self.nodes.index(node)]
        first = sum(self.setup(each).processes for each in before)
        return range(first, first + self.setup(node).processes)

    @property
    def world_size(self) -> int:
        return self.ranks(self.nodes[-1]).stop

    async def ask(
        self, node: Node, command: str, timeout: float = COMMAND_SECONDS, /, **request: Any
    ) -> Any:
        return await ask_agent(node, self.setup(node).python, command, timeout, request)

    async def send(self, node: Node, key: str, remote: str) -> None:
        """Copy a file from the store to a node."""
        with ExitStack() as stack:
            path = await asyncio.to_thread(stack.enter_context, self.run.store.fetched(key))
            if not path.exists():
                raise FileNotFoundError(f"{self.run.store.url(key)} is missing from the store")
            await node.put(path, remote)


async def ask_agent(
    node: Node, python: str, command: str, timeout: float, request: dict[str, Any]
) -> Any:
    argv = [python, agent_path(node), command]
    stdin = json.dumps(request).encode()
    answer = await run_checked(node, argv, f"the step `{command}`", stdin=stdin, timeout=timeout)
    return json.loads(answer.splitlines()[-1])


@asynccontextmanager
async def fetched(node: Node, remote: str) -> AsyncIterator[Path]:
    """A local copy of a node's file, for the length of the block."""
    with scratch_folder() as folder:
        await node.get(remote, folder / "file")
        yield folder / "file"


def agent_path(node: Node) -> str:
    return f"{node.folder}/gpuflow.pyz"


@cache
def agent_archive() -> bytes:
    """All of `training/`, as one file that Python can run."""
    root, buffer = Path(training.__file__).parent, io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        members = {"__main__.py": f"from {_SHIPPED_NAME}.agent.main import main\n\nmain()\n"}
        for path in sorted(root.rglob("*.py")):
            members[f"{_SHIPPED_NAME}/{path.relative_to(root).as_posix()}"] = path.read_text(
                "utf-8"
            )
        for name, source in members.items():
            archive.writestr(zipfile.ZipInfo(name), source, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
