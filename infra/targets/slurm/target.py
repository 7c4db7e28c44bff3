"""Submits, follows and cancels one batch job."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gpuflow.core.concurrency import to_the_end
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store, store_id
from gpuflow.core.units import duration
from gpuflow.infra.remote.commands import remove, run_checked, runner_archive
from gpuflow.infra.remote.node import COMMAND_SECONDS, Completed, Node, Shell
from gpuflow.infra.targets.base import Owner
from gpuflow.infra.targets.managed.mirror import Mirror
from gpuflow.infra.targets.queued.target import QueuedJob, QueueState, node_name
from gpuflow.infra.targets.slurm import state
from gpuflow.infra.targets.slurm.folder import RemoteFolder
from gpuflow.infra.targets.slurm.login import Listed, Login
from gpuflow.infra.targets.slurm.script import CANCELLING, LOG, batch_script
from gpuflow.training.formats.launch import ARCHIVE, LAUNCH, SECRETS, Launch, sealed

# What a cancelled job has for its last checkpoint, and then for leaving the queue.
_SAVE_SECONDS, _LEAVE_SECONDS = 120, 300
# Sites ask that squeue be called seldom. The journals show a running job's progress.
_LONGEST_PAUSE_SECONDS = 30
_LOG_LINES = 15


class SlurmJob(QueuedJob):
    """The state has `who` has submitted it and, unless the nodes see the store, their `copy`."""

    def __init__(self, cluster: ClusterRecord, store: Store, owner: Owner) -> None:
        super().__init__(cluster, store, owner)
        self._login = Login(cluster.settings, cluster.id)
        self._is_ours = self._is_fetched = False
        self._last: QueueState | None = None
        self._changed_at = self._asked_at = -math.inf

    def login_node(self) -> Node | None:
        # A Python that is named may come from a module, which only the job loads.
        return None if self._job.environment.python else self._login.node

    async def teardown(self) -> None:
        await super().teardown()
        if not self._cluster.state:
            return
        if self._mirror:
            await to_the_end(self._mirror.fetch_checkpoint)
            await self._fetch()
            await to_the_end(self._mirror.remove)
        await remove(node := await self._login.reach(), node.folder)

    def close(self) -> None:
        self._login.close()

    async def _locate(self) -> dict[str, Any]:
        login, found = self._login, {"who": await self._login.who()}
        if not (login.is_here and self._store.is_folder):
            found["copy"] = f"{login.root}/stores/{await to_the_end(store_id, self._store)}"
        self._cluster.state |= found
        self._owner.save()
        argv = ["sh", "-c", 'umask 077 && mkdir -p "$1"', "sh", login.node.folder]
        await run_checked(login.node, argv, "making the run's folder")
        return found

    async def _stage(self, launch: Launch, secrets: dict[str, str]) -> str:
        python = self._job.environment.python or self._cluster.setups[self._login.node.name].python
        # The environment is whole, so the nodes need no internet.
        launch, (hidden, pad) = replace(launch, pip_arguments=[]), sealed(secrets)
        volume, own = self._volume, launch.keys
        files = {ARCHIVE: runner_archive(), **({SECRETS: hidden} if secrets else {})}
        if self._mirror:
            await to_the_end(self._mirror.send, launch)
        else:
            files[LAUNCH] = launch.dump()
        for name, content in files.items():
            await to_the_end(volume.write, f"{own.attempt}/{name}", content)
        await to_the_end(volume.write, own.current, own.attempt.encode())
        folder, seconds = volume.url(own.attempt), self._cluster.seconds_left
        return batch_script(self._config, self._name, folder, python, pad * bool(secrets), seconds)

    async def _send(self, request: str) -> None:
        # To its end, or a job could turn up after teardown has found none.
        submitting = asyncio.ensure_future(
            self._login.ask("sbatch", "--parsable", stdin=request.encode())
        )
        try:
            answer = await asyncio.shield(submitting)
        finally:
            await asyncio.wait([submitting])
        self._adopt(answer.split()[-1].partition(";")[0])

    async def _ask(self) -> QueueState | None:
        now = time.monotonic()
        pause = min((now - self._changed_at) / 10, _LONGEST_PAUSE_SECONDS)
        if self._last and now - self._asked_at < pause and not self._journals.outcomes:
            return self._last
        found, self._asked_at = await self._state(), now
        if found != self._last:
            self._last, self._changed_at = found, now
        return found

    async def _state(self) -> QueueState | None:
        if not (jobs := await self._jobs()):
            return None
        self._adopt((job := jobs[0]).id)
        if job.state not in state.ENDED:
            return state.live(job)
        await to_the_end(self._journals.read_on)
        log = await to_the_end(self._volume.read, f"{self._attempt_key}/{LOG}") or b""
        tail = "\n".join(log.decode(errors="replace").splitlines()[-_LOG_LINES:])
        return state.ended(job, tail, self._journals.has_begun)

    async def _stop(self) -> None:
        live, began = await self._live(), time.monotonic()
        if running := [each.id for each in live if each.state == "RUNNING"]:
            # Which may fail, if it has ended meanwhile.
            await self._login.run(["scancel", "--batch", f"--signal={CANCELLING}", *running])
        while live:
            waited = time.monotonic() - began
            if waited > _SAVE_SECONDS + _LEAVE_SECONDS:
                raise TryAgain(
                    f"After {duration(waited)}, job {live[0].id} is still {live[0].state}"
                )
            if due := [
                j.id
                for j in live
                if j.state != "RUNNING" or j.id not in running or waited > _SAVE_SECONDS
            ]:
                await self._login.run(["scancel", *due])
            await asyncio.sleep(min(0.5 + waited / 10, 5))
            live = await self._live()

    async def _fetch(self) -> None:
        if self._mirror and not self._is_fetched:
            await to_the_end(self._mirror.fetch_model, False)
            self._is_fetched = True

    async def _shells(self, folders: dict[int, str]) -> Sequence[Shell]:
        job_id = str(self._cluster.job_id)
        return [
            _Step(node_name(at), folder, self._login, job_id, at) for at, folder in folders.items()
        ]

    async def _jobs(self) -> list[Listed]:
        if not self._is_ours and (who := await self._login.who()) != self._cluster.state["who"]:
            raise GpuflowError(
                f"The job is that of {self._cluster.state['who']}, and here you are {who}"
            )
        self._is_ours = True
        return await self._login.jobs(self._name)

    async def _live(self) -> list[Listed]:
        return [each for each in await self._jobs() if each.state not in state.ENDED]

    @cached_property
    def _volume(self) -> Store:
        if copy := self._cluster.state.get("copy"):
            return RemoteFolder(self._login, copy, asyncio.get_running_loop())
        return self._store

    @cached_property
    def _mirror(self) -> Mirror | None:
        is_needed = self._volume is not self._store
        return Mirror(self._store, self._volume, self._cluster.id) if is_needed else None


@dataclass
class _Step(Shell):
    """A further step of the job, on one of its nodes."""

    name: str
    folder: str
    login: Login
    job_id: str
    rank: int

    async def run(self, argv: Sequence[str], *, timeout: float = COMMAND_SECONDS) -> Completed:
        return await self.login.run([*self._srun(), *argv], timeout=timeout)

    async def interact(self, argv: Sequence[str]) -> int:
        return await self.login.node.interact(self.login.wrapped([*self._srun("--pty"), *argv]))

    def _srun(self, *options: str) -> list[str]:
        where = f"--jobid={self.job_id}", "--nodes=1", "--ntasks=1", f"--relative={self.rank}"
        return ["srun", *where, "--overlap", "--quiet", "--chdir=/", *options]
