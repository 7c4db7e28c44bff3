"""Makes and removes the nodes of a local run."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path

from gpuflow.core.concurrency import to_the_end
from gpuflow.core.errors import GpuflowError
from gpuflow.core.home import gpuflow_home
from gpuflow.core.job.schema import job_from
from gpuflow.core.run.budget import Budget
from gpuflow.core.run.process import ProcessId
from gpuflow.core.run.record import RunRecord
from gpuflow.infra.remote.local import LocalNode
from gpuflow.infra.remote.node import Node, Role
from gpuflow.infra.remote.processes import end_marked


class LocalMachine:
    def __init__(self, record: RunRecord) -> None:
        own, folder = ProcessId.own(), gpuflow_home() / "nodes" / record.run_id
        here = {"host": own.host, "space": own.space, "folder": str(folder)}
        self._record, self._placement = record, record.placement or here
        self._is_here = any(self._placement[key] == here[key] for key in ("host", "space"))
        self._folder = Path(self._placement["folder"])
        job = job_from(record.job)
        nodes, self._role = job.target.node_count, Role(gpus=job.target.gpus)
        self._allowance = Budget(record, job)
        self._node_folders = [self._folder / f"node-{index}" for index in range(nodes)]
        if self._folder.name != record.run_id:
            raise GpuflowError(f"The record of {record.run_id} names another run's folder")

    async def provision(self, save: Callable[[], None]) -> list[Node]:
        self._require_here()
        self._allowance.hold_free_nodes()
        self._record.placement = self._placement
        save()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in self._node_folders:
            folder.mkdir(exist_ok=True)
        return await self.attach()

    async def attach(self) -> list[Node]:
        self._require_here()
        return [LocalNode(folder, self._role) for folder in self._node_folders if folder.is_dir()]

    async def check(self, after_failure: bool) -> None:
        """Nobody can take a local node away."""

    async def teardown(self) -> None:
        self._require_here()
        await to_the_end(end_marked, self._folder)
        if self._folder.exists():
            await to_the_end(_remove, self._folder)

    def close(self) -> None:
        pass

    def _require_here(self) -> None:
        if not self._is_here:
            host = self._placement["host"]
            raise GpuflowError(f"The run's processes are on {host}. Give the command there.")


def _remove(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except PermissionError:
        # A script may leave read-only folders.
        for path in folder.rglob("*"):
            if path.is_dir() and not path.is_symlink():
                path.chmod(0o700)
        shutil.rmtree(folder)
