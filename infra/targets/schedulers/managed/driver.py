"""Implements the driver for a managed platform, whose jobs bill and are found by their tags."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from gpuflow.core import clock
from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.job.environment import registry_login
from gpuflow.core.job.managed import ManagedTarget
from gpuflow.core.job.schema import Job
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store
from gpuflow.core.store.bucket import BucketStore
from gpuflow.infra.targets.base import Owner, Status, Unusable
from gpuflow.infra.targets.billing import sweep
from gpuflow.infra.targets.billing.resources import RentedResources
from gpuflow.infra.targets.reports import AttemptReports
from gpuflow.infra.targets.schedulers.driver import Driver
from gpuflow.infra.targets.schedulers.managed.contract import Platform, Submission, job_tags
from gpuflow.training.formats.files import digest_of
from gpuflow.training.formats.launch import Launch

# Vertex AI gives its reason about a minute after a job has failed.
_REASON_SECONDS = 90.0


class PlatformDriver(Driver):
    poll_seconds = 5.0

    def __init__(
        self, cluster: ClusterRecord, store: Store, owner: Owner, platform: Platform[Any]
    ) -> None:
        super().__init__(cluster, store, owner)
        self._platform, self._rented = platform, RentedResources(cluster, store, owner, platform)
        self._has_ended = False

    async def prepare(self, job: Job, config: ManagedTarget) -> None:
        rented = self._rented
        if rented.has_begun:
            raise Unusable("The earlier try has made no job")
        await rented.begin(config)
        if resources := self._platform.program(config, self._submission(job, 0)):
            await rented.create(resources, config.create_timeout)
            rented.state.known["cluster"] = await self._cluster_id()

    def gpus_by_node(self, config: ManagedTarget) -> dict[str, int]:
        return self._platform.replicas(config)

    async def stage(
        self, job: Job, config: ManagedTarget, launch: Launch, secrets: dict[str, str]
    ) -> dict[str, Any]:
        for name, content in self._platform.files.items():
            await to_thread_shielded(self.volume.write, f"{launch.keys.attempt}/{name}", content)
        if secrets:
            await self._store_secrets(config, secrets)
        login = registry_login(job.environment, secrets)
        submission = replace(self._submission(job, launch.number), login=login)
        return self._platform.request(config, submission)

    async def submit(self, request: dict[str, Any]) -> None:
        rented, had_asked = self._rented, self._rented.state.has_asked
        rented.note_asking()
        try:
            job_id = await rented.session.change(lambda account: account.submit(request))
        except TryAgain:
            raise
        except GpuflowError:
            # It was refused outright, so no job can turn up later.
            rented.state.is_creating, rented.state.has_asked = False, had_asked
            rented.save()
            raise
        self._found(job_id)

    async def describe(self, reports: AttemptReports) -> Status | None:
        rented = self._rented
        if self._cluster.job_id is None:
            tags = job_tags(*rented.ids, rented.state)
            if not (job_id := await rented.session.call(lambda each: each.submitted(tags))):
                return None
            self._found(job_id)
        status, reason = await self._ask()
        if status.phase == "cancelled":
            error = GpuflowError(f"The job {self._cluster.job_id} was cancelled outside gpuflow")
            return replace(status, error=error)
        if status.phase == "failed":
            await to_thread_shielded(reports.read_on)
            reason = reason or ("" if reports.last_word else await self._late_reason())
            said = f"the job is {status.text}: {reason or 'no reason is given'}"
            error = self._platform.errors.classify(rented.where, said, GpuflowError)
            status = replace(status, error=error)
        rented.has_billed |= status.phase in ("running", "succeeded") or bool(reports.heartbeats)
        return status

    async def cancel(self) -> None:
        if self._cluster.job_id and not self._has_ended:
            session, ids = self._rented.session, self._rented.ids
            await sweep.sweep(session, *ids, only=lambda each: each.kind == "job")
            with suppress(GpuflowError):
                await self._ask()

    async def clean_up(self) -> None:
        rented = self._rented
        may_run = self._cluster.job_id is not None and not self._has_ended
        await rented.delete(
            may_be_unlisted=rented.has_begun and (rented.state.is_creating or may_run)
        )
        if rented.has_begun and (secret := rented.state.secret):
            await rented.session.change(lambda account: account.delete_secret(secret))

    @cached_property
    def volume(self) -> Store:
        url = self._mount[0]
        return self._store if url == self._store.location else BucketStore(url)

    @property
    def _mount(self) -> tuple[str, str]:
        cluster = self._cluster
        return self._platform.mount(cluster.settings, self._store.location, cluster.store_id)

    def _submission(self, job: Job, attempt: int) -> Submission:
        return Submission(job, *self._rented.ids, self._rented.state, attempt, self._mount[1])

    async def _store_secrets(self, config: ManagedTarget, secrets: dict[str, str]) -> None:
        rented, content = self._rented, json.dumps(secrets)
        name = rented.state.secret = f"gpuflow-{digest_of(job_tags(*rented.ids, rented.state))}"
        rented.save()
        until = rented.state.deadline
        await rented.session.change(lambda each: each.store_secret(name, content, config, until))

    def _found(self, job_id: str) -> None:
        self._rented.state.is_creating = False
        self._adopt(job_id)
        self._rented.save()

    async def _ask(self) -> tuple[Status, str]:
        """Return the job's status and the platform's reason for it. Note any new links."""
        job_id, links = self._cluster.job_id, self._cluster.links
        found = await self._rented.session.call(lambda account: account.status(job_id))
        if new := {title: url for title, url in found.links.items() if title not in links}:
            links |= new
            note("\n".join(f"{title}: {url}" for title, url in new.items()))
            self._rented.save()
        self._has_ended = found.status.has_ended
        return found.status, found.reason

    async def _late_reason(self) -> str:
        async for _ in clock.Polls(self.poll_seconds, _REASON_SECONDS):
            with suppress(TryAgain):
                if reason := (await self._ask())[1]:
                    return reason
        return ""

    async def _cluster_id(self) -> str:
        async for _ in clock.Polls(sweep.POLL_SECONDS, sweep.SETTLE_SECONDS):
            if found := await self._rented.session.find(*self._rented.ids):
                return found[0].id
        raise TryAgain(f"{self._rented.where} does not list the cluster that it has made")
