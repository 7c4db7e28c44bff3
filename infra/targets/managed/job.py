"""One job on a managed platform: submits it, follows it, and brings back what it has made."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from tenacity import retry, retry_if_exception_type, stop_after_delay

from gpuflow.core.concurrency import to_the_end
from gpuflow.core.errors import GpuflowError, NoCapacity, NodeLost, TryAgain
from gpuflow.core.job.managed import ManagedTarget
from gpuflow.core.job.schema import runs_in_workspace
from gpuflow.core.progress import note
from gpuflow.core.result import NodeSummary
from gpuflow.core.run.run import Run
from gpuflow.core.store import Store
from gpuflow.core.store.bucket import BucketStore
from gpuflow.infra.attempts.cluster import agent_archive
from gpuflow.infra.attempts.model import describe_model, is_model_stored, model_key
from gpuflow.infra.remote.node import Node
from gpuflow.infra.targets.cloud.placement import SiteRecord
from gpuflow.infra.targets.cloud.site import Belonging, LiveSite
from gpuflow.infra.targets.cloud.sweep import pause, settled_at
from gpuflow.infra.targets.managed import mirror
from gpuflow.infra.targets.managed.contract import Status, Submission, job_folder
from gpuflow.infra.targets.managed.packing import launch_for
from gpuflow.infra.targets.managed.reports import Reports
from gpuflow.infra.targets.registry import platform_of
from gpuflow.training.formats.launch import AGENT, LAUNCH, SEALED, STARTER, sealed
from gpuflow.training.formats.model import DESCRIPTION

if TYPE_CHECKING:
    from gpuflow.infra.attempts.cluster import Cluster

_POLL_SECONDS = 5.0
# Vertex AI gives its reason about a minute after a job has failed.
_REASON_SECONDS = 90.0
# How long to keep asking what has become of a job, before a failure would cancel it.
_OUTAGE_SECONDS = 300.0
# For a platform that runs a file, and not a command.
_STARTER = b"""import runpy, sys

sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class ManagedJob(LiveSite):
    def __init__(
        self,
        target: ManagedTarget,
        record: SiteRecord,
        belonging: Belonging,
        store: Store,
        owner: Cluster | None,
    ) -> None:
        super().__init__(target, record, belonging)
        self._target, self._store, self._owner = target, store, owner
        self._platform = platform_of(target.kind)
        self._url, self._mount = self._platform.exchange(target, store.location, belonging.store_id)
        self._folder = job_folder(belonging.run_id, record.number)
        self._status = Status("waiting", "")
        self.replicas = self._platform.replicas(target)

    @cached_property
    def reports(self) -> Reports:
        return Reports(self._exchange, self._folder)

    async def create(self, save: Callable[[], None]) -> None:
        record, has_gpus = self._run.record, any(self.replicas.values())
        record.nodes = [NodeSummary(name=name, address="") for name in self.replicas]
        record.device, record.backend = ("cuda", "nccl") if has_gpus else ("cpu", "gloo")
        record.job_id, record.links = None, {}
        save()
        submission = self._submission(await to_the_end(self._stage))
        if resources := self._platform.program(self._target, submission):
            await self._up(resources)
            submission = replace(
                submission, known=self.record.known | {"cluster": await self._cluster_id()}
            )
        await asyncio.to_thread(self._run.lease.confirm)
        request = self._platform.request(self._target, submission)
        try:
            job_id = await to_the_end(self._session.call_now, lambda each: each.submit(request))
        except TryAgain:
            raise
        except GpuflowError:
            # Refused outright, so no job can turn up later.
            self.record.is_creating = False
            raise
        self._adopt(job_id)
        save()

    @retry(
        retry=retry_if_exception_type(TryAgain),
        wait=lambda _: _POLL_SECONDS,
        stop=stop_after_delay(_OUTAGE_SECONDS),
        reraise=True,
    )
    async def why_unusable(self) -> str | None:
        if self.record.job_id is None:
            # The reply to a submit may have been lost, and a listing may lag.
            tags, not_before = self._submission("").tags, settled_at()
            while not (job_id := await self._session.call(lambda each: each.submitted(tags))):
                if time.monotonic() > not_before:
                    return "The earlier submit has made no job"
                await pause()
            self._adopt(job_id)
        status = await self._ask()
        is_lost = status.has_ended and status.phase != "succeeded"
        return (
            f"The job {self.record.job_id} is {status.state}, so another follows"
            if is_lost
            else None
        )

    async def gather(self, save: Callable[[], None], replacements: int) -> list[Node]:
        """Wait for the job to get its machines."""
        deadline = time.monotonic() + self._create_seconds

        def has_begun() -> bool:
            if self.reports.has_begun or self._status.phase == "running":
                return True
            if time.monotonic() > deadline and not self._status.has_ended:
                raise self._too_slow()
            return False

        save()
        await self._follow(until=has_begun)
        if self._status.phase != "succeeded" and not has_begun():
            raise await self._failure()
        self.has_billed = True
        return []

    async def wait_until_ready(self) -> None:
        """Until each replica has checked its GPUs, and met the others."""
        await self._follow(until=lambda: len(self.reports.ready) == len(self.replicas))
        if len(self.reports.ready) < len(self.replicas):
            await self._raise_unless_succeeded()

    async def finish(self) -> None:
        await self._follow(until=lambda: False)
        await self._raise_unless_succeeded()
        run = self._run
        if runs_in_workspace(run.job):
            description = describe_model(run).dump()
            await to_the_end(self._exchange.write, model_key(run, DESCRIPTION), description)
        await to_the_end(self._bring_back)
        if not is_model_stored(run):
            raise GpuflowError(f"The job {self.record.job_id} has succeeded, and left no model")

    async def check(self, after_failure: bool) -> None:
        """Following the job tells all."""

    def close(self) -> None:
        pass

    async def remove(self) -> None:
        await super().remove()
        await to_the_end(self._clear_exchange)

    def _may_be_unlisted(self) -> bool:
        return self.record.is_creating or (bool(self.record.job_id) and not self._status.has_ended)

    @property
    def _run(self) -> Run:
        assert self._owner is not None
        return self._owner.run

    @cached_property
    def _exchange(self) -> Store:
        return self._store if self._url == self._store.location else BucketStore(self._url)

    def _submission(self, pad: str) -> Submission:
        site, (store_id, run_id) = self.record, self._ids
        where = site.number, site.zone, site.deadline, site.known
        return Submission(self._run.job, store_id, run_id, *where, self._mount, pad)

    def _stage(self) -> str:
        """Put all that the job needs in the exchange. Returns the pad for its secrets."""
        assert self._owner is not None
        if runs_in_workspace(self._run.job):
            return ""
        is_mirrored = self._exchange is not self._store
        launch, pad = launch_for(self._owner, self.replicas, is_mirrored), b""
        files = {LAUNCH: launch.dump(), AGENT: agent_archive(), STARTER: _STARTER}
        if self._owner.secrets:
            plain = json.dumps(self._owner.secrets).encode()
            files[SEALED] = sealed(plain, pad := secrets.token_bytes(len(plain)))
        if is_mirrored:
            shards = {name for role in launch.roles for name in role.shards}
            mirror.send_inputs(self._run, self._exchange, shards)
        for name, content in files.items():
            self._exchange.write(f"{self._folder}/{name}", content)
        return pad.hex()

    async def _cluster_id(self) -> str:
        not_before = settled_at()
        while not (found := await self._session.find(*self._ids)):
            if time.monotonic() > not_before:
                raise TryAgain(f"{self._where} does not list the cluster that it has made")
            await pause()
        return found[0].id

    def _adopt(self, job_id: str) -> None:
        self.record.job_id = self._run.record.job_id = job_id
        self.record.is_creating = False
        note(f"Submitted the job {job_id}")

    async def _ask(self) -> Status:
        status: Status = await self._session.call(lambda each: each.status(self.record.job_id))
        if status.state != self._status.state:
            note(f"The job is {status.state}")
        self._status, links = status, self._run.record.links
        if new := {title: url for title, url in status.links.items() if title not in links}:
            links |= new
            note("\n".join(f"{title}: {url}" for title, url in new.items()))
            self._run.save()
        return status

    async def _follow(self, until: Callable[[], bool]) -> None:
        """Or until the job has ended. It needs nothing from us, so an outage only delays news."""
        complaint = ""
        while True:
            try:
                # Asked first, because a replica publishes its last lines before it ends.
                status = await self._ask()
                await to_the_end(self.reports.catch_up)
                if self._exchange is not self._store:
                    await to_the_end(
                        mirror.fetch_checkpoint, self._exchange, self._store, self._ids[1]
                    )
                if until() or status.has_ended:
                    return
            except TryAgain as error:
                if str(error) != complaint:
                    note(f"{error}\nAsking again")
                complaint = str(error)
            await asyncio.sleep(_POLL_SECONDS)

    async def _raise_unless_succeeded(self) -> None:
        if self._status.phase == "succeeded":
            return
        error = await self._failure()
        # Another job may get machines, here or elsewhere.
        raise NodeLost(str(error)) if isinstance(error, NoCapacity | TryAgain) else error

    async def _failure(self) -> GpuflowError:
        reports = self.reports
        if reports.has_reached_limit() or time.time() > self.record.deadline:
            return self._run.budget.reached()
        if error := reports.own_fault():
            return error
        if self._status.phase == "cancelled":
            return GpuflowError(f"The job {self.record.job_id} was cancelled outside gpuflow")
        if error := reports.passing_fault():
            return error
        await self._wait_for_reason()
        said = f"the job is {self._status.state}: {self._status.reason or 'no reason is given'}"
        return self._errors.classify(self._where, said, GpuflowError)

    async def _wait_for_reason(self) -> None:
        deadline = time.monotonic() + _REASON_SECONDS
        while not self._status.reason and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(TryAgain):
                await self._ask()

    def _bring_back(self) -> None:
        if self._exchange is not self._store:
            mirror.fetch_checkpoint(self._exchange, self._store, self._ids[1])
            mirror.copy_model(self._exchange, self._store, self._ids[1])

    def _clear_exchange(self) -> None:
        run = self._run
        if self._exchange is self._store:
            # Nothing is lost if this stays.
            with suppress(GpuflowError):
                self._store.delete(self._folder)
            return
        try:
            if run.record.status not in ("completed", "rejected"):
                self._bring_back()
            self._exchange.delete(run.key("").rstrip("/"))
        except GpuflowError as error:
            raise TryAgain(
                f"The job has ended, but its files are still in {self._exchange.location}: {error}"
            ) from None
