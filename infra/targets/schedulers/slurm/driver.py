"""Submits, describes and cancels one batch job."""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cached_property

from gpuflow.core import clock
from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.job.queued import SlurmTarget
from gpuflow.core.job.schema import Job
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store, store_id
from gpuflow.core.units import duration
from gpuflow.infra.remote.commands import remove, run_checked
from gpuflow.infra.remote.node import COMMAND_SECONDS, Completed, Node, Reader, Shell, Writer
from gpuflow.infra.targets.base import Owner, Status
from gpuflow.infra.targets.reports import AttemptReports
from gpuflow.infra.targets.schedulers.driver import Driver, node_name
from gpuflow.infra.targets.schedulers.slurm import state
from gpuflow.infra.targets.schedulers.slurm.folder import RemoteFolder
from gpuflow.infra.targets.schedulers.slurm.login import Listed, Login
from gpuflow.infra.targets.schedulers.slurm.script import CANCELLING, LOG, batch_script
from gpuflow.training.formats.launch import Launch
from gpuflow.training.formats.ticket import SECRETS, encrypt

# What a cancelled job has for its last checkpoint, and then for leaving the queue.
_SAVE_SECONDS, _LEAVE_SECONDS = 120, 300
# Sites ask that squeue be called seldom. The journals show a running job's progress.
_LONGEST_PAUSE_SECONDS = 30
_LOG_LINES = 15
# Joins standard input and output to a port, which may listen only on the node's loopback.
_BRIDGE = 'exec 3<>"/dev/tcp/localhost/$0" 4<&0 && { cat <&4 >&3 & cat <&3; kill $!; } 2>/dev/null'
_BEGIN = "gpuflow-begin"
_BLACKWELL = re.compile(r"blackwell|(?<![a-z0-9])(g?b[123]00|rtx.?(pro|50\d0))", re.IGNORECASE)


class SlurmDriver(Driver):
    """The state has `who` has submitted the job and, unless it sees the store, its `copy`."""

    poll_seconds = 1.0

    def __init__(self, cluster: ClusterRecord, store: Store, owner: Owner) -> None:
        super().__init__(cluster, store, owner)
        self._login, self._is_ours = Login(cluster.settings, cluster.id), False
        self._last: Status | None = None
        self._changed_at = self._asked_at = -math.inf

    async def prepare(self, job: Job, config: SlurmTarget) -> None:
        login, found = self._login, {"who": await self._login.who()}
        if not (login.is_here and self._store.is_folder):
            found["copy"] = f"{login.root}/stores/{await to_thread_shielded(store_id, self._store)}"
        self._cluster.state |= found
        self._owner.save()
        argv = ["sh", "-c", 'umask 077 && mkdir -p "$1"', "sh", login.node.folder]
        await run_checked(login.node, argv, "making the run's folder")

    def login_node(self, job: Job) -> Node | None:
        # A Python that is named may come from a module, which only the job loads.
        return None if job.environment.python else self._login.node

    async def torch_backend(self, config: SlurmTarget) -> str | None:
        """Choose a CUDA 12 build, since the login node cannot see the compute nodes' driver.

        It runs on drivers from 525 on, and on every GPU before Blackwell.
        """
        if not config.gpus:
            return None
        partition = [f"--partition={config.partition}"] if config.partition else []
        models = config.gpu or await self._login.ask("sinfo", "-h", "--format=%G %f", *partition)
        return None if _BLACKWELL.search(models) else "cu126"

    async def stage(
        self, job: Job, config: SlurmTarget, launch: Launch, secrets: dict[str, str]
    ) -> str:
        python = job.environment.python or self._cluster.setups[self._login.node.name].python
        attempt, key = launch.keys.attempt, ""
        if secrets:
            encrypted, key = encrypt(secrets)
            await to_thread_shielded(self.volume.write, f"{attempt}/{SECRETS}", encrypted)
        folder, seconds = self.volume.url(attempt), self._cluster.seconds_left
        return batch_script(config, self.name, folder, python, key, seconds)

    async def submit(self, request: str) -> None:
        # It is awaited even if cancelled, or a job could turn up after teardown has found none.
        submitting = asyncio.ensure_future(
            self._login.ask("sbatch", "--parsable", stdin=request.encode())
        )
        try:
            answer = await asyncio.shield(submitting)
        finally:
            await asyncio.wait([submitting])
        self._adopt(answer.split()[-1].partition(";")[0])

    async def describe(self, reports: AttemptReports) -> Status | None:
        now = clock.monotonic()
        pause = min((now - self._changed_at) / 10, _LONGEST_PAUSE_SECONDS)
        is_ending = any(beat.has_ended for beat in reports.heartbeats.values())
        if self._last and now - self._asked_at < pause and not is_ending:
            return self._last
        found, self._asked_at = await self._status(reports), now
        if found != self._last:
            self._last, self._changed_at = found, now
        return found

    async def cancel(self) -> None:
        if running := [each.id for each in await self._live() if each.state == "RUNNING"]:
            # This may fail, if the job has ended meanwhile.
            await self._login.run(["scancel", "--batch", f"--signal={CANCELLING}", *running])
        async for waited in clock.Polls(1, _SAVE_SECONDS + _LEAVE_SECONDS):
            if not (live := await self._live()):
                return
            saving = running if waited < _SAVE_SECONDS else []
            if due := [j.id for j in live if j.state != "RUNNING" or j.id not in saving]:
                await self._login.run(["scancel", *due])
        raise TryAgain(f"After {duration(waited)}, job {live[0].id} is still {live[0].state}")

    async def clean_up(self) -> None:
        if self._cluster.state:
            await remove(node := await self._login.reach(), node.folder)

    @cached_property
    def volume(self) -> Store:
        if copy := self._cluster.state.get("copy"):
            return RemoteFolder(self._login, copy, asyncio.get_running_loop())
        return self._store

    async def shells(self, folders: dict[int, str]) -> Sequence[Shell]:
        job_id = str(self._cluster.job_id)
        return [
            _Step(node_name(at), folder, self._login, job_id, at) for at, folder in folders.items()
        ]

    def close(self) -> None:
        self._login.close()

    async def _status(self, reports: AttemptReports) -> Status | None:
        if not (jobs := await self._jobs()):
            return None
        self._adopt((job := jobs[0]).id)
        if job.state not in state.ENDED:
            return state.live(job, "," in (self._cluster.settings["partition"] or ""))
        await to_thread_shielded(reports.read_on)
        log = await to_thread_shielded(self.volume.read, f"{reports.key}/{LOG}") or b""
        tail = "\n".join(log.decode(errors="replace").splitlines()[-_LOG_LINES:])
        return state.ended(job, tail, bool(reports.heartbeats))

    async def _jobs(self) -> list[Listed]:
        if not self._is_ours and (who := await self._login.who()) != self._cluster.state["who"]:
            raise GpuflowError(
                f"The job is that of {self._cluster.state['who']}, and here you are {who}"
            )
        self._is_ours = True
        return await self._login.jobs(self.name)

    async def _live(self) -> list[Listed]:
        return [each for each in await self._jobs() if each.state not in state.ENDED]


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

    @asynccontextmanager
    async def connect(self, port: int) -> AsyncIterator[tuple[Reader, Writer]]:
        argv = [*self._srun("--unbuffered"), "bash", "-c", _BRIDGE, str(port)]
        async with self.login.node.stream(self.login.wrapped(argv, _BEGIN)) as (reader, writer):
            # What a login shell has printed comes first.
            printed = b""
            while not printed.endswith(_BEGIN.encode()) and (more := await reader.read(1)):
                printed += more
            yield reader, writer

    def _srun(self, *options: str) -> list[str]:
        where = f"--jobid={self.job_id}", "--nodes=1", "--ntasks=1", f"--relative={self.rank}"
        return ["srun", *where, "--overlap", "--quiet", "--chdir=/", *options]
