"""A job in the queue of a cluster that the team owns, such as Kubernetes or Slurm."""

from __future__ import annotations

import asyncio
import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gpuflow.core.concurrency import to_the_end
from gpuflow.core.errors import BadInput, GpuflowError, NoCapacity, TryAgain
from gpuflow.core.job.schema import Job
from gpuflow.core.progress import note
from gpuflow.core.store import Store, keys
from gpuflow.core.units import duration
from gpuflow.infra.remote.node import Node, Shell
from gpuflow.infra.targets.base import Events, InPhase, Outlook, Status, Target, Unusable
from gpuflow.infra.targets.managed.journals import JournalReader
from gpuflow.training.formats import ticket
from gpuflow.training.formats.launch import FINAL_CAUSES, Launch

# How long after a lost reply the scheduler may still begin to list the job.
SETTLE_SECONDS = 30.0
# How long a job may be queued: if a fallback is left to try, and if none is.
_BEFORE_FALLBACK_SECONDS, _QUEUE_SECONDS = 1800, 14 * 86400
# A shared file system may show the runners' last words so much later than the job's end.
_LAG_SECONDS = 90


@dataclass(frozen=True)
class QueueState(InPhase):
    # In the scheduler's words, with any reason for waiting.
    text: str
    # Why it has failed, or why it will never start.
    error: GpuflowError | None = None


class QueuedJob(Target):
    """One cluster is one job, whose name follows from the cluster's record.

    The state says where that is and, from just before the submit on, when it was `asked_at`.
    """

    poll_seconds = 1.0
    # Whether a job that the scheduler starts again goes on from its last checkpoint.
    _can_restart = True
    _said, _has_started, _ended_at = "", False, 0.0
    # Set by `provision`.
    _job: Job
    _config: Any

    @abstractmethod
    async def _locate(self) -> dict[str, Any]:
        """For the state: what finds the same cluster again, whatever the defaults are by then."""

    @abstractmethod
    async def _stage(self, launch: Launch, secrets: dict[str, str]) -> Any:
        """Put what the runners read where they will see it. Returns the request."""

    @abstractmethod
    async def _send(self, request: Any) -> None: ...

    @abstractmethod
    async def _ask(self) -> QueueState | None:
        """None if the scheduler does not list the job, which it also forgets once it has ended."""

    @abstractmethod
    async def _stop(self) -> None:
        """Returns once the runners have stored what they can, and nothing of the job is left."""

    @abstractmethod
    async def _shells(self, folders: dict[int, str]) -> Sequence[Shell]:
        """For the nodes of those ranks, whose own folders these are."""

    async def provision(self, job: Job, config: Any) -> list[Node]:
        self._job, self._config, state = job, config, self._cluster.state
        if "asked_at" not in state:
            # Whatever was staged has not been sent.
            self._cluster.attempt = None
            state |= await self._locate()
            self._owner.save()
        elif self._cluster.attempt is None:
            raise Unusable(f"The job {self._name} has ended, so another follows")
        else:
            await self._join()
        return []

    def gpus_by_node(self) -> dict[str, int]:
        settings = self._cluster.settings
        return {node_name(rank): settings["gpus"] for rank in range(settings["nodes"])}

    async def submit(self, launch: Launch, secrets: dict[str, str]) -> None:
        self._owner.save()
        request = await self._stage(launch, secrets)
        self._cluster.state["asked_at"] = time.time()
        self._owner.save()
        await self._send(request)

    async def status(self) -> Status:
        state = await self._look()
        if state.text != self._said:
            note(f"The job is {state.text}")
        self._said = state.text
        if state.phase == "succeeded":
            await self._fetch()
        if state.has_ended:
            return Status(state.phase, self._journals.take_events(), state.error)
        self._has_started |= state.phase == "running" or self._journals.have_met
        if self._has_started:
            return Status("running", self._journals.take_events())
        if time.time() - self._cluster.state["asked_at"] > (seconds := self._queue_seconds):
            late = f"{self._cluster.kind} has not started the job in {duration(seconds)}"
            error = NoCapacity(f"{late} (target.create_timeout). It is {state.text}")
            return Status("failed", error=error)
        # The first nodes' events wait for the others, or the job would pass for started.
        return Status("waiting")

    async def outlook(self, is_thorough: bool) -> Outlook:
        if "asked_at" not in self._cluster.state:
            return Outlook("unknown")
        state, journals = await self._look(), self._journals
        if not state.has_ended:
            # Following a live job takes the job's settings, which come with `provision`.
            return Outlook("running" if is_thorough else "unknown")
        if state.phase == "succeeded":
            return Outlook("succeeded", journals.last_time)
        is_final = journals.causes & FINAL_CAUSES or not isinstance(
            state.error, TryAgain | NoCapacity
        )
        return Outlook("failed" if is_final else "unknown", journals.last_time)

    async def cancel(self) -> Events:
        if "asked_at" not in self._cluster.state:
            return []
        await self._stop()
        await to_the_end(self._journals.read_on)
        return self._journals.take_events()

    async def teardown(self) -> None:
        if "asked_at" in self._cluster.state:
            await self._stop()

    async def shells(self) -> Sequence[Shell]:
        state = await self._ask() if self._cluster.attempt else None
        if state is None or state.phase != "running":
            now = f"is {state.text}" if state else "is not there"
            raise BadInput(f"A shell needs a job that is running, and that of this run {now}")
        ranks, folders = range(self._cluster.settings["nodes"]), {}
        for rank in ranks:
            key = ticket.folder_key(self._attempt_key, node_name(rank))
            if folder := await to_the_end(self._volume.read, key):
                folders[rank] = folder.decode()
        return await self._shells(folders)

    async def _fetch(self) -> None:
        """Bring what the job has stored into the store, unless that is where it is."""
        return

    @property
    def _volume(self) -> Store:
        """What the runners read and write."""
        return self._store

    @property
    def _name(self) -> str:
        return job_name(self._cluster.id, self._cluster.number)

    @property
    def _attempt_key(self) -> str:
        return keys.attempt(self._cluster.id, self._attempt.number)

    @cached_property
    def _journals(self) -> JournalReader:
        return JournalReader(self._volume, ticket.reports(self._attempt_key))

    @property
    def _queue_seconds(self) -> float:
        is_last = self._config is list(self._job.targets().values())[-1]
        usual = _QUEUE_SECONDS if is_last else _BEFORE_FALLBACK_SECONDS
        return float(self._config.create_timeout or usual)

    def _adopt(self, job_id: str) -> None:
        if self._cluster.job_id is None:
            self._cluster.job_id = job_id
            self._owner.save()
            note(f"Submitted the job {job_id}")

    async def _join(self) -> None:
        """Raises Unusable unless the job of an earlier try or owner may still succeed."""
        settled_at = self._cluster.state["asked_at"] + SETTLE_SECONDS
        while self._cluster.job_id is None and time.time() < settled_at and not await self._ask():
            await asyncio.sleep(self.poll_seconds)
        if (state := await self._look()).phase in ("failed", "cancelled"):
            raise Unusable(f"The job {self._name} is {state.text}, so another follows")

    async def _look(self) -> QueueState:
        """The first node's runner knows best how training has ended."""
        # Asked first, because a runner publishes its last events before it ends.
        state = await self._ask()
        await to_the_end(self._journals.read_on)
        outcome = self._journals.outcomes.get(node_name(0), "")
        if outcome is None:
            return QueueState("succeeded", "complete")
        if state is None:
            error = TryAgain(f"{self._cluster.kind} no longer lists the job {self._name}")
            return QueueState("failed", "gone", error)
        if (
            outcome
            and state.phase == "waiting"
            and (outcome in FINAL_CAUSES or not self._can_restart)
        ):
            return QueueState("failed", "stopped")
        if state.phase == "succeeded":
            self._ended_at = self._ended_at or time.monotonic()
            if time.monotonic() - self._ended_at < _LAG_SECONDS:
                return QueueState("running", state.text)
        return state


def job_name(run_id: str, number: int) -> str:
    """With a pod's number after it, it fits a host name."""
    return f"gpuflow-{run_id[-44:].lstrip('-')}-{number}"


def node_name(rank: int) -> str:
    return f"node-{rank}"
