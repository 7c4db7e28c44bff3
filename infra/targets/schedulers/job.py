"""Submits and follows a scheduler's job. The scheduler finds machines and starts the runners."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from gpuflow.core import clock
from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.errors import BadInput, GpuflowError, NoCapacity, TryAgain
from gpuflow.core.job.schema import Job, runs_in_workspace
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store
from gpuflow.core.units import duration
from gpuflow.infra.remote.commands import runner_archive
from gpuflow.infra.remote.node import Node, Shell
from gpuflow.infra.targets.access import delete_unfinished_model, hand_over
from gpuflow.infra.targets.base import Events, Owner, PermanentError, Status, Target, Unusable
from gpuflow.infra.targets.billing import sweep
from gpuflow.infra.targets.mirror import Mirror
from gpuflow.infra.targets.reports import AttemptReports
from gpuflow.infra.targets.schedulers.driver import Driver
from gpuflow.training.formats.launch import ARCHIVE, Launch

# How long a job may be queued by default: if a fallback is left to try, and if none is.
_BEFORE_FALLBACK_SECONDS, _QUEUE_SECONDS = 1800, 14 * 86400
# Of the scheduler and the runners, one may report a success so much later than the other.
_LAG_SECONDS = 90
# How long to keep asking what has become of a job, before a failure would cancel it.
_OUTAGE_SECONDS = 300.0
# The key in the record's state of the time just before the job was submitted.
_ASKED_AT = "asked_at"


class ScheduledJob(Target):
    """A target whose cluster is one job. After a failure, a new cluster takes its place."""

    # Set by `provision`.
    _job: Job
    _config: Any

    def __init__(self, cluster: ClusterRecord, store: Store, owner: Owner, driver: Driver) -> None:
        super().__init__(cluster, store, owner)
        self._driver, self.poll_seconds = driver, driver.poll_seconds
        self._said, self._has_started, self._is_fetched = "", False, False
        self._half_done_at, self._fetched_checkpoints = math.inf, 0
        # A notebook or a JAR runs with no runner.
        self._has_runners = True

    async def provision(self, job: Job, config: Any) -> list[Node]:
        self._job, self._config, self._has_runners = job, config, not runs_in_workspace(job)
        if not self._was_submitted:
            # Whatever was staged has not been sent.
            self._cluster.attempt = None
            await self._driver.prepare(job, config)
        elif self._cluster.attempt is None:
            raise Unusable(f"The job {self._name} has ended, so another follows")
        elif (status := await self._find()).phase in ("failed", "cancelled"):
            raise Unusable(f"The job {self._name} is {status.text}, so another follows")
        return []

    def gpus_by_node(self) -> dict[str, int]:
        return self._driver.gpus_by_node(self._config)

    @property
    def volume(self) -> Store:
        return self._driver.volume

    def login_node(self) -> Node | None:
        return self._driver.login_node(self._job)

    async def torch_backend(self) -> str | None:
        return await self._driver.torch_backend(self._config)

    async def submit(self, launch: Launch, secrets: dict[str, str]) -> None:
        self._attempt.nodes = [node.name for node in launch.nodes] if self._has_runners else []
        self._owner.save()
        if self._has_runners:
            await to_thread_shielded(self._stage, launch, self._driver.volume, self._mirror)
        request = await self._driver.stage(self._job, self._config, launch, secrets)
        self._cluster.state[_ASKED_AT] = clock.now()
        self._owner.save()
        await self._driver.submit(request)

    async def status(self) -> Status:
        status = await self._look()
        if status.text != self._said:
            note(f"The job is {status.text}")
        self._said = status.text
        if status.phase == "succeeded":
            await self._fetch_all(has_succeeded=True)
        elif self._mirror and (stored := self._reports.checkpoints) > self._fetched_checkpoints:
            await to_thread_shielded(self._mirror.fetch_checkpoint)
            self._fetched_checkpoints = stored
        if status.has_ended:
            return replace(status, events=self._reports.take_events())
        self._has_started |= status.phase == "running" or self._reports.have_met
        if self._has_started:
            return Status("running", events=self._reports.take_events() + self._milestones())
        if clock.now() - self._cluster.state[_ASKED_AT] > (seconds := self._queue_seconds):
            where = " ".join(filter(None, (self._cluster.kind, self._cluster.zone)))
            late = f"{where} has not started the job in {duration(seconds)}"
            error = NoCapacity(f"{late} (target.create_timeout). It is {status.text}")
            return Status("failed", error=error)
        # The first nodes' events wait for the others, or the job would pass for started.
        return Status("waiting")

    async def probe(self, is_thorough: bool) -> Status:
        if not self._was_submitted:
            return Status("unknown")
        # A reaper comes round again, but a run that fails here would have its job cancelled.
        status = await (self._look if is_thorough else self._find)(waits_for_scheduler=False)
        if not status.has_ended:
            # Following a live job takes the job's settings, which come with `provision`.
            return Status("running" if is_thorough else "unknown")
        last, beats = self._reports.last_word, self._reports.heartbeats.values()
        ended_at = max((beat.at for beat in beats), default=None)
        if status.phase == "succeeded":
            return Status("succeeded", billed_until=ended_at)
        if status.phase == "cancelled" or isinstance(status.error, PermanentError):
            is_final = True
        else:
            is_final = (
                last.is_final if last else not isinstance(status.error, TryAgain | NoCapacity)
            )
        return Status("failed" if is_final else "unknown", billed_until=ended_at)

    async def cancel(self) -> Events:
        if not self._was_submitted:
            return []
        await self._driver.cancel()
        await to_thread_shielded(self._reports.read_on)
        return self._reports.take_events()

    async def teardown(self) -> None:
        if self._was_submitted:
            await self._driver.cancel()
        await self._driver.clean_up()
        if not self._cluster.state or not self._mirror:
            return
        location = self._driver.volume.location
        try:
            await self._fetch_all(has_succeeded=False)
            await to_thread_shielded(self._mirror.remove)
        except GpuflowError as error:
            if self._cluster.job_id is None:
                return note(f"No job was made. Files may be left in {location}: {error}")
            raise TryAgain(
                f"The job has ended, but its files are still in {location}: {error}"
            ) from None

    async def shells(self) -> Sequence[Shell]:
        status = await self._look() if self._was_submitted and self._cluster.attempt else None
        if status is None or status.phase != "running":
            now = f"is {status.text}" if status else "is not there"
            raise BadInput(f"A shell needs a job that is running, and that of this run {now}")
        ranks, beats = self._attempt.nodes, self._reports.heartbeats
        return await self._driver.shells({ranks.index(name): beats[name].folder for name in beats})

    def close(self) -> None:
        self._driver.close()

    @property
    def _was_submitted(self) -> bool:
        return _ASKED_AT in self._cluster.state

    @property
    def _name(self) -> str:
        return self._cluster.job_id or self._driver.name

    @cached_property
    def _reports(self) -> AttemptReports:
        attempt = self._attempt
        return AttemptReports(self._driver.volume, self._cluster.id, attempt.number, attempt.nodes)

    @cached_property
    def _mirror(self) -> Mirror | None:
        volume = self._driver.volume
        if volume is self._store:
            return None
        return Mirror(self._store, volume, self._cluster.id, self._owner.confirm)

    @property
    def _queue_seconds(self) -> float:
        is_last = self._config is list(self._job.targets().values())[-1]
        usual = _QUEUE_SECONDS if is_last else _BEFORE_FALLBACK_SECONDS
        return float(self._config.create_timeout or usual)

    def _milestones(self) -> Events:
        """Stand in for the runners of a job that has none, and so nothing to check or fetch."""
        passed = () if self._attempt.nodes else ("verified", "sharded")
        return [("driver", {"kind": "reached", "milestone": each}) for each in passed]

    def _stage(self, launch: Launch, volume: Store, mirror: Mirror | None) -> None:
        if mirror:
            mirror.send(launch)
        volume.write(f"{launch.keys.attempt}/{ARCHIVE}", runner_archive())
        hand_over(volume, launch, self._owner.confirm)
        if not self._has_runners:
            delete_unfinished_model(volume, launch.run_id, self._owner.confirm)

    async def _fetch_all(self, has_succeeded: bool) -> None:
        """Copy the last checkpoint and the model from the mirror to the store."""
        if self._mirror and not self._is_fetched:
            await to_thread_shielded(self._mirror.fetch_all, has_succeeded)
            self._is_fetched = True

    async def _find(self, waits_for_scheduler: bool = True) -> Status:
        """Look for the job of an earlier try or owner, whose submit may have had no reply."""
        settled_at = self._cluster.state[_ASKED_AT] + sweep.SETTLE_SECONDS
        async for _ in clock.Polls(self.poll_seconds, _OUTAGE_SECONDS):
            try:
                may_turn_up = clock.now() < settled_at
                status = await self._look(waits_for_scheduler)
                if self._cluster.job_id or not may_turn_up:
                    return status
            except TryAgain as error:
                outage = error
        raise outage

    async def _look(self, waits_for_scheduler: bool = True) -> Status:
        """Join what the scheduler says of the job with what its first node has reported."""
        # The scheduler is asked first, because a runner stores its last events before it ends.
        status = await self._driver.describe(self._reports)
        await to_thread_shielded(self._reports.read_on)
        last = self._reports.last_word
        if last and last.is_final and last.cause:
            return Status("failed", "failed")
        has_succeeded = bool(last and last.is_final)
        if status is None:
            error = TryAgain(f"{self._cluster.kind} does not list the job {self._name}")
            status = Status("failed", "gone", error)
        if has_succeeded and (status.has_ended or not waits_for_scheduler):
            return Status("succeeded", "complete")
        if has_succeeded or (status.phase == "succeeded" and self._attempt.nodes):
            # The other is waited for: for the runners' last events, and so that the scheduler
            # shows the job as complete and not as cancelled.
            self._half_done_at = min(self._half_done_at, clock.monotonic())
            if clock.monotonic() - self._half_done_at < _LAG_SECONDS:
                return Status("running", status.text)
            return Status("succeeded", "complete")
        if last and status.phase == "waiting" and not self._driver.can_restart:
            return Status("failed", "stopped")
        return status
