"""Defines the driver that each scheduler supplies to `ScheduledJob`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from gpuflow.core.errors import BadInput
from gpuflow.core.job.schema import Job, runs_own_program
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store
from gpuflow.infra.remote.node import Node, Shell
from gpuflow.infra.targets.base import NO_SHELL, Backend, Owner, Status, Unsupported, refused_at
from gpuflow.infra.targets.reports import AttemptReports
from gpuflow.training.formats.launch import Launch


class Driver(ABC):
    """Speaks to a scheduler about one cluster's job, whose name follows from the record."""

    # How long to wait between two calls of `describe`.
    poll_seconds: float
    # Whether a job that the scheduler starts again can go on from its last checkpoint.
    can_restart = True

    def __init__(self, cluster: ClusterRecord, store: Store, owner: Owner) -> None:
        self._cluster, self._store, self._owner = cluster, store, owner

    @abstractmethod
    async def prepare(self, job: Job, config: Any) -> None:
        """Note in the record where the job will be, and create what has to exist before it."""

    @abstractmethod
    async def stage(self, job: Job, config: Any, launch: Launch, secrets: dict[str, str]) -> Any:
        """Put what only this scheduler needs where the job will see it. Return the request."""

    @abstractmethod
    async def submit(self, request: Any) -> None: ...

    @abstractmethod
    async def describe(self, reports: AttemptReports) -> Status | None:
        """Return the job's status, or None if the scheduler does not list it, or no longer does."""

    @abstractmethod
    async def cancel(self) -> None:
        """End the job. Return once its runners have stored what they can, and it has stopped."""

    async def clean_up(self) -> None:
        """Remove all else that is the cluster's, and confirm it. It follows `cancel`."""
        return

    @property
    def volume(self) -> Store:
        """Return the store as the runners see it. Any other than the run's own is a mirror."""
        return self._store

    def gpus_by_node(self, config: Any) -> dict[str, int]:
        return {node_name(rank): config.gpus for rank in range(config.nodes)}

    def login_node(self, job: Job) -> Node | None:
        return None

    async def torch_backend(self, config: Any) -> str | None:
        return None

    async def shells(self, folders: dict[int, str]) -> Sequence[Shell]:
        """Return a shell for each of these ranks, which starts in that folder."""
        raise BadInput(NO_SHELL.format(self._cluster.kind))

    def close(self) -> None:
        return

    @property
    def name(self) -> str:
        return job_name(self._cluster.id, self._cluster.number)

    def _adopt(self, job_id: str) -> None:
        if self._cluster.job_id is None:
            self._cluster.job_id = job_id
            self._owner.save()
            note(f"Submitted the job {job_id}")


class SchedulerBackend(Backend):
    def check(self, path: str, job: Job, config: Any) -> None:
        with refused_at(path):
            # The nodes cannot be surveyed before the job starts.
            if job.data.on_nodes and not runs_own_program(job):
                raise Unsupported(
                    "here the built-in trainer needs data.source, in place of data.on_nodes"
                )

    def check_warm(self, config: Any) -> None:
        raise Unsupported(f"{config.kind} takes a job's machines back with the job")


def job_name(run_id: str, number: int) -> str:
    """Return a name that still fits a host name with a pod's number after it."""
    return f"gpuflow-{run_id[-44:].lstrip('-')}-{number}"


def node_name(rank: int) -> str:
    return f"node-{rank}"
