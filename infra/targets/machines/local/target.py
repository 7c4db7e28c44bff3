"""Makes and removes the nodes of a local run."""

from __future__ import annotations

import shutil
from collections.abc import Collection
from pathlib import Path

from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.errors import GpuflowError
from gpuflow.core.home import gpuflow_home
from gpuflow.core.job.schema import Job
from gpuflow.core.job.targets import LocalTarget
from gpuflow.core.run.process import ProcessId
from gpuflow.infra.remote.commands import enter_path, run_checked
from gpuflow.infra.remote.local import LocalNode
from gpuflow.infra.remote.node import Node, Role
from gpuflow.infra.remote.processes import end_marked
from gpuflow.infra.targets.machines.target import Machines


class LocalMachine(Machines):
    """The state names this machine, and the cluster's `folder` on it."""

    async def provision(self, job: Job, config: LocalTarget) -> list[Node]:
        own, folder = ProcessId.own(), gpuflow_home() / "nodes" / self._cluster.id
        here = {"host": own.host, "space": own.space, "folder": str(folder)}
        self._cluster.state = self._cluster.state or here
        folders = [self._folder() / f"node-{index}" for index in range(config.nodes)]
        self._owner.save()
        self._folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        for each in folders:
            each.mkdir(exist_ok=True)
        return self._use([LocalNode(each, Role(gpus=config.gpus)) for each in folders])

    async def attach(self) -> list[Node]:
        folders = self._folder().glob("node-*") if self._cluster.state else ()
        return [LocalNode(each, Role()) for each in sorted(folders, key=lambda f: int(f.name[5:]))]

    def can_be_taken(self) -> bool:
        return self._cluster.state.get("space") == ProcessId.own().space

    async def teardown(self) -> None:
        if self._cluster.state:
            await to_thread_shielded(end_marked, folder := self._folder())
            for node in await self.attach():
                if Path(enter := enter_path(node)).exists():
                    await run_checked(node, [enter, "--remove"], "removing its container")
            if folder.exists():
                await to_thread_shielded(_remove, folder)

    async def _not_gone(self, names: Collection[str]) -> dict[str, str]:
        """Return nothing, since a local node that cannot be asked has lost its folder."""
        return {}

    def _folder(self) -> Path:
        state, own = self._cluster.state, ProcessId.own()
        if state["host"] != own.host and state["space"] != own.space:
            raise GpuflowError(
                f"The run's processes are on {state['host']}. Give the command there."
            )
        if Path(state["folder"]).name != self._cluster.id:
            raise GpuflowError(f"The record of {self._cluster.id} names another run's folder")
        return Path(state["folder"])


def _remove(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except PermissionError:
        # A script may leave read-only folders.
        for path in folder.rglob("*"):
            if path.is_dir() and not path.is_symlink():
                path.chmod(0o700)
        shutil.rmtree(folder)
