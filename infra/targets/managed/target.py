"""A job on a managed platform, which finds the machines and starts the runners itself."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from tenacity import retry, retry_if_exception_type, stop_after_delay

from gpuflow.core.concurrency import to_the_end
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.job.environment import registry_login
from gpuflow.core.job.managed import ManagedTarget
from gpuflow.core.job.schema import Job, runs_in_workspace
from gpuflow.core.progress import note
from gpuflow.core.store import Store, keys
from gpuflow.core.store.bucket import BucketStore
from gpuflow.infra.remote.commands import runner_archive
from gpuflow.infra.remote.node import Node
from gpuflow.infra.targets.base import Events, Outlook, Status, Unusable
from gpuflow.infra.targets.cloud.rented import Rented
from gpuflow.infra.targets.cloud.sweep import pause, settled_at, sweep
from gpuflow.infra.targets.managed.contract import STARTER, JobState, Platform, Submission, job_tags
from gpuflow.infra.targets.managed.journals import JournalReader
from gpuflow.infra.targets.managed.mirror import Mirror
from gpuflow.training.formats.launch import (
    ARCHIVE,
    FINAL_CAUSES,
    SECRETS,
    Launch,
    sealed,
)

# Vertex AI gives its reason about a minute after a job has failed.
_REASON_SECONDS = 90.0
# How long to keep asking what has become of a job, before a failure would cancel it.
_OUTAGE_SECONDS = 300.0
_STARTER = b"""import runpy, sys

sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class ManagedJob(Rented):
    """One cluster is one job. After a failure, another cluster takes its place."""

    poll_seconds = 5.0
    _vendor: Platform[Any]
    _job_state = JobState("waiting", "")
    _is_fetched = False
    # Set by `provision`.
    _job: Job
    _config: ManagedTarget

    async def provision(self, job: Job, config: ManagedTarget) -> list[Node]:
        self._job, self._config = job, config
        if self._has_begun:
            await self._join()
        else:
            await self._begin(config)
            if resources := self._vendor.program(config, self._submission(0, "")):
                await self._up(resources, config.create_timeout)
                self._state.known["cluster"] = await self._cluster_id()
        self._queued_since: float | None = None
        self._has_started = False
        return []

    def gpus_by_node(self) -> dict[str, int]:
        return self._vendor.replicas(self._config)

    async def submit(self, launch: Launch, secrets: dict[str, str]) -> None:
        self._save()
        pad = "" if runs_in_workspace(self._job) else await to_the_end(self._stage, launch, secrets)
        await to_the_end(self._owner.confirm)
        login = registry_login(self._job.environment, secrets)
        request = self._vendor.request(
            self._config, replace(self._submission(launch.number, pad), login=login)
        )
        had_asked = self._state.has_asked
        self._note_asking()
        try:
            job_id = await to_the_end(self._session.call_now, lambda each: each.submit(request))
        except TryAgain:
            raise
        except GpuflowError:
            # Refused outright, so no job can turn up later.
            self._state.is_creating, self._state.has_asked = False, had_asked
            self._save()
            raise
        self._adopt(job_id)

    async def status(self) -> Status:
        # Asked first, because a runner publishes its last events before it ends.
        state = await self._ask()
        await to_the_end(self._journals.read_on)
        if self._mirror:
            await to_the_end(self._fetch, self._mirror, state.phase == "succeeded")
        if state.has_ended:
            error = await self._error()
            return Status(state.phase, self._journals.take_events(), error)
        if self._vendor.restarts_failed_jobs and self._journals.has_failed_for_good:
            self._has_billed = True
            return Status("failed", self._journals.take_events())
        self._has_started |= state.phase == "running" or self._journals.has_begun
        self._has_billed |= self._has_started
        self._queued_since = self._queued_since or time.monotonic()
        if not self._has_started:
            if time.monotonic() - self._queued_since > self._config.create_timeout:
                raise self._too_slow(self._config.create_timeout)
            return Status("waiting")
        events = self._journals.take_events()
        if runs_in_workspace(self._job):
            # A notebook or JAR has no runner, and so nothing to check and no shards.
            events += [
                ("driver", {"kind": "reached", "milestone": m}) for m in ("verified", "sharded")
            ]
        return Status("running", events)

    async def outlook(self, is_thorough: bool) -> Outlook:
        if not self._has_begun or not self._state.job_id:
            return Outlook("unknown")
        if not (state := await self._ask()).has_ended:
            # Following a live job takes the job's settings, which come with `provision`.
            return Outlook("running" if is_thorough else "unknown")
        await to_the_end((journals := self._journals).read_on)
        if state.phase == "succeeded":
            return Outlook("succeeded", journals.last_time)
        is_final = state.phase == "cancelled" or journals.causes & FINAL_CAUSES
        return Outlook("failed" if is_final else "unknown", journals.last_time)

    async def cancel(self) -> Events:
        if self._has_begun and self._state.job_id and not self._job_state.has_ended:
            await sweep(self._session, *self._ids, only=lambda each: each.kind == "job")
            await to_the_end(self._journals.read_on)
        return self._journals.take_events()

    async def teardown(self) -> None:
        await super().teardown()
        if not self._has_begun or not self._mirror:
            return
        try:
            await to_the_end(self._fetch, self._mirror, False, True)
            await to_the_end(self._mirror.remove)
        except GpuflowError as error:
            if not self._state.has_asked:
                return note(
                    f"No job was made. Files may be left in {self._volume.location}: {error}"
                )
            raise TryAgain(
                f"The job has ended, but its files are still in {self._volume.location}: {error}"
            ) from None

    def _may_be_unlisted(self) -> bool:
        may_run = self._state.job_id is not None and not self._job_state.has_ended
        return self._state.is_creating or may_run

    @cached_property
    def _mount(self) -> tuple[str, str]:
        cluster = self._cluster
        return self._vendor.mount(cluster.settings, self._store.location, cluster.store_id)

    @cached_property
    def _volume(self) -> Store:
        """What the job has mounted."""
        url = self._mount[0]
        return self._store if url == self._store.location else BucketStore(url)

    @cached_property
    def _mirror(self) -> Mirror | None:
        is_needed = self._volume is not self._store
        return Mirror(self._store, self._volume, self._cluster.id) if is_needed else None

    @cached_property
    def _journals(self) -> JournalReader:
        return JournalReader(self._volume, keys.attempt(self._cluster.id, self._attempt.number))

    def _submission(self, attempt: int, pad: str) -> Submission:
        return Submission(self._job, *self._ids, self._state, attempt, self._mount[1], pad)

    def _stage(self, launch: Launch, secrets: dict[str, str]) -> str:
        """Put all that the runners need where they will see it. Returns the pad for the secrets."""
        files, pad = {ARCHIVE: runner_archive(), STARTER: _STARTER}, ""
        if secrets:
            files[SECRETS], pad = sealed(secrets)
        if self._mirror:
            self._mirror.send(launch)
        for name, content in files.items():
            self._volume.write(f"{launch.keys.attempt}/{name}", content)
        return pad

    def _fetch(self, mirror: Mirror, has_succeeded: bool, has_ended: bool = False) -> None:
        if not self._is_fetched:
            mirror.fetch_checkpoint()
            if has_succeeded or has_ended:
                mirror.fetch_model(has_succeeded)
                self._is_fetched = True

    @retry(
        retry=retry_if_exception_type(TryAgain),
        wait=lambda _: ManagedJob.poll_seconds,
        stop=stop_after_delay(_OUTAGE_SECONDS),
        reraise=True,
    )
    async def _join(self) -> None:
        """Raises Unusable unless the job of an earlier try or owner may still succeed."""
        tags, not_before = job_tags(*self._ids, self._state), settled_at()
        # The reply to a submit may have been lost, and a listing may lag.
        while self._state.job_id is None:
            if job_id := await self._session.call(lambda each: each.submitted(tags)):
                self._adopt(job_id)
            elif self._cluster.attempt is None or time.monotonic() > not_before:
                raise Unusable("The earlier try has made no job")
            else:
                await pause()
        state = await self._ask()
        if self._cluster.attempt is None or state.phase in ("failed", "cancelled"):
            raise Unusable(f"The job {self._state.job_id} is {state.state}, so another follows")

    async def _cluster_id(self) -> str:
        not_before = settled_at()
        while not (found := await self._session.find(*self._ids)):
            if time.monotonic() > not_before:
                raise TryAgain(f"{self._where} does not list the cluster that it has made")
            await pause()
        return found[0].id

    def _adopt(self, job_id: str) -> None:
        self._state.job_id = self._cluster.job_id = job_id
        self._state.is_creating = False
        self._save()
        note(f"Submitted the job {job_id}")

    async def _ask(self) -> JobState:
        state: JobState = await self._session.call(lambda each: each.status(self._state.job_id))
        if state.state != self._job_state.state:
            note(f"The job is {state.state}")
        self._job_state, links = state, self._cluster.links
        if new := {title: url for title, url in state.links.items() if title not in links}:
            links |= new
            note("\n".join(f"{title}: {url}" for title, url in new.items()))
            self._save()
        return state

    async def _error(self) -> GpuflowError | None:
        """Why the job has ended, in the platform's words."""
        self._has_billed |= self._journals.has_begun or self._job_state.phase == "succeeded"
        if self._job_state.phase == "succeeded":
            return None
        if self._job_state.phase == "cancelled":
            return GpuflowError(f"The job {self._state.job_id} was cancelled outside gpuflow")
        deadline = time.monotonic() + _REASON_SECONDS * (not self._journals.causes)
        while not self._job_state.reason and time.monotonic() < deadline:
            await asyncio.sleep(self.poll_seconds)
            with suppress(TryAgain):
                await self._ask()
        reason = self._job_state.reason or "no reason is given"
        said = f"the job is {self._job_state.state}: {reason}"
        return self._vendor.errors.classify(self._where, said, GpuflowError)
