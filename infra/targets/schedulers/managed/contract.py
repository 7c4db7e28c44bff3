"""Defines what a platform's own folder supplies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from gpuflow.core.job.clouds import OWN_TAG_PREFIX
from gpuflow.core.job.managed import ManagedTarget
from gpuflow.core.job.schema import Job
from gpuflow.core.store import keys
from gpuflow.infra.pulumi.resources import Resource
from gpuflow.infra.targets.base import Status
from gpuflow.infra.targets.billing.vendor import Account, Vendor, ZoneState, own_tags

TRY_TAG = f"{OWN_TAG_PREFIX}try"

_Target = TypeVar("_Target", bound=ManagedTarget)


@dataclass(frozen=True)
class Submission:
    job: Job
    store_id: str
    run_id: str
    state: ZoneState
    # The attempt's number.
    attempt: int
    # Where the job sees the store, or the copy of it that it reaches.
    mount: str
    # The user and password for the registry of the job's image.
    login: tuple[str, str] | None = field(default=None, repr=False)

    @property
    def tags(self) -> dict[str, str]:
        return job_tags(self.store_id, self.run_id, self.state)

    @property
    def folder(self) -> str:
        return f"{self.mount}/{keys.attempt(self.run_id, self.attempt)}"


def job_tags(store_id: str, run_id: str, state: ZoneState) -> dict[str, str]:
    return own_tags(store_id, run_id, state.deadline) | {TRY_TAG: str(state.number)}


@dataclass(frozen=True)
class PlatformJob:
    status: Status
    # Why it has ended, in the platform's words.
    reason: str = ""
    links: dict[str, str] = field(default_factory=dict)


class PlatformAccount(Account, Protocol):
    """An account on a managed platform. `find` lists live jobs, and deleting one cancels it."""

    def submit(self, request: dict[str, Any]) -> str:
        """Submit a job, and return its id."""

    def submitted(self, tags: Mapping[str, str]) -> str | None:
        """Return the id of the job with exactly these tags, even if it has ended."""

    def status(self, job_id: str) -> PlatformJob: ...

    def store_secret(self, name: str, content: str, target: Any, until: float) -> None:
        """Keep the job's secrets in the platform's own store for them, where the job may read."""

    def delete_secret(self, name: str) -> None:
        """Delete what `store_secret` has made. Deleting what is absent succeeds."""


@dataclass(frozen=True)
class Platform(Vendor, Generic[_Target]):
    """The parts of a managed platform that need neither its SDK nor a network."""

    # Raises Unsupported.
    check: Callable[[Job, _Target], None]
    # Each replica's GPUs, by its name.
    replicas: Callable[[_Target], dict[str, int]]
    hourly_cost: Callable[[_Target], float | None]
    # From the target's settings and the store's location and id: the store or the copy of it that
    # the job reaches, as a URL and as the job sees it.
    mount: Callable[[Mapping[str, Any], str, str], tuple[str, str]]
    # What must exist before the request is sent, if anything.
    program: Callable[[_Target, Submission], list[Resource]]
    request: Callable[[_Target, Submission], dict[str, Any]]
    # What the job needs in the attempt's folder, beside the launch and the runner.
    files: Mapping[str, bytes] = field(default_factory=dict)
