"""Creates, describes and deletes one Indexed Job."""

from __future__ import annotations

import asyncio
import base64
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from functools import cached_property

from gpuflow.core import clock
from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.job.environment import registry_auth
from gpuflow.core.job.queued import KubernetesTarget
from gpuflow.core.job.schema import Job
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.run.record import find_record
from gpuflow.core.store import Store
from gpuflow.core.units import duration
from gpuflow.infra.remote.commands import runner_archive
from gpuflow.infra.remote.node import Shell
from gpuflow.infra.targets.access import sizes_for
from gpuflow.infra.targets.base import Owner, Status
from gpuflow.infra.targets.billing.vendor import RUN_TAG
from gpuflow.infra.targets.disk import need_of_inputs
from gpuflow.infra.targets.reports import AttemptReports
from gpuflow.infra.targets.schedulers.driver import Driver, node_name
from gpuflow.infra.targets.schedulers.kubernetes import manifest, state
from gpuflow.infra.targets.schedulers.kubernetes.api import Namespace
from gpuflow.infra.targets.schedulers.kubernetes.grants import grant_for
from gpuflow.infra.targets.schedulers.kubernetes.kueue import why_suspended
from gpuflow.infra.targets.schedulers.kubernetes.manifest import Manifest, Object
from gpuflow.infra.targets.schedulers.kubernetes.shell import PodShell
from gpuflow.training.formats import ticket
from gpuflow.training.formats.grant import Scope
from gpuflow.training.formats.launch import ARCHIVE, LAUNCH, Launch
from gpuflow.training.formats.reports import heartbeat_key

# For so long, a reason for waiting may pass: a registry's fault, or an autoscaler's first look.
PATIENCE_SECONDS = 60.0
# A pod that stays for so long after its grace period is on a node that has gone silent.
_SILENT_SECONDS = 30
_DELETE_SECONDS = manifest.GRACE_SECONDS + 120
_RENEW_SECONDS = 60
_CORES_PER_GPU = 4


class KubernetesDriver(Driver):
    """The state has the `context`, `namespace` and `server`, and when to `renew` the grant."""

    poll_seconds = 2.0

    def __init__(self, cluster: ClusterRecord, store: Store, owner: Owner) -> None:
        super().__init__(cluster, store, owner)
        self.can_restart = store.is_folder
        self._seen_at, self._troubled_at = -math.inf, math.inf

    async def prepare(self, job: Job, config: KubernetesTarget) -> None:
        api = await to_thread_shielded(lambda: self._api)
        self._cluster.state |= {"context": api.context, "namespace": api.name, "server": api.server}
        self._owner.save()

    async def stage(
        self, job: Job, config: KubernetesTarget, launch: Launch, secrets: dict[str, str]
    ) -> list[Object]:
        cluster, shard_bytes = self._cluster, max(node.shard_bytes for node in launch.nodes)
        shard_bytes += need_of_inputs(launch.inputs, len(launch.nodes)).likely
        made = Manifest(job, config, cluster.id, self.name, cluster.seconds_left, shard_bytes)
        location = manifest.STORE_MOUNT if config.claim else self._store.location
        # A pod sees all of its node's cores, and threads for all would slow everybody there.
        cores = config.cpus or _CORES_PER_GPU * config.gpus or 1
        told = ticket.Ticket(launch.keys.attempt, location, made.leader, cores, secrets)
        files = {ARCHIVE: runner_archive(), ticket.TICKET: json.dumps(asdict(told)).encode()}
        if not config.claim:
            files[ticket.GRANT] = await to_thread_shielded(self._new_grant, launch)
            await to_thread_shielded(self._prepare_bucket, launch)
        if auth := registry_auth(job.environment, secrets):
            files[manifest.LOGIN] = auth.encode()
        # The Secret is first, as pods that wait for one would hold their GPUs.
        return [made.secret(_encoded(files)), made.indexed_job()]

    async def submit(self, request: list[Object]) -> None:
        for made in request:
            await to_thread_shielded(self._api.ensure, made)
        await to_thread_shielded(self._live_job)

    async def describe(self, reports: AttemptReports) -> Status | None:
        return await to_thread_shielded(self._describe, reports)

    async def cancel(self) -> None:
        async for _ in clock.Polls(0.5, _DELETE_SECONDS):
            if not (left := await to_thread_shielded(self._delete)):
                break
        else:
            raise TryAgain(f"After {duration(_DELETE_SECONDS)}, {self._api} still has {left}")
        # The pods read their grant from the Secret to the end. The Job may never have owned these.
        for kind in ("services", "secrets"):
            await to_thread_shielded(self._api.delete, kind, self.name)

    async def shells(self, folders: dict[int, str]) -> Sequence[Shell]:
        pods = {state.rank_of(pod): pod for pod in await asyncio.to_thread(self._pods)}
        return [
            PodShell(node_name(rank), folder, self._api, pods[rank]["metadata"]["name"])
            for rank, folder in folders.items()
            if rank in pods
        ]

    @cached_property
    def _api(self) -> Namespace:
        return Namespace(self._cluster.settings | self._cluster.state)

    @cached_property
    def _has_fitted(self) -> bool:
        """Return whether the run has lost nodes, which shows that the cluster can have such."""
        record = find_record(self._store, self._cluster.id)
        return bool(record and record.recoveries)

    def _describe(self, reports: AttemptReports) -> Status | None:
        if (job := self._live_job()) is None:
            # After that time, it may be Kubernetes' own clean-up that has deleted it.
            if clock.now() - self._seen_at > manifest.TTL_SECONDS:
                return None
            error = GpuflowError(f"The job {self.name} was deleted outside gpuflow")
            return Status("cancelled", "deleted", error)
        self._forget_silent(pods := self._pods())
        if job["status"].get("failed"):
            reports.read_on()
        if ended := state.ended(job, pods, set(reports.heartbeats)):
            self._seen_at = -math.inf
            return ended
        self._seen_at = clock.now()
        if clock.now() > self._cluster.state.get("renew", math.inf):
            self._renew_grant(reports.key)
        if state.is_running(job, pods):
            self._troubled_at = math.inf
            return Status("running", "running")
        return self._waiting(job, pods)

    def _live_job(self) -> Object | None:
        """Return the Job unless it is deleted. At first sight, it is made the owner of the rest."""
        if (job := self._find_job()) is None or "deletionTimestamp" in job["metadata"]:
            return None
        if self._cluster.job_id is None:
            uid = job["metadata"]["uid"]
            self._api.patch("secrets", self.name, {"metadata": manifest.owned_by(self.name, uid)})
            self._api.ensure(manifest.service(self.name, self._cluster.id, uid))
            self._adopt(self.name)
            self._seen_at = clock.now()
        return job

    def _find_job(self) -> Object | None:
        """Return the Job. Raise if it is absent from another cluster, which proves nothing."""
        job, known = self._api.get("jobs", self.name), self._cluster.state
        if job:
            known["server"] = self._api.server
        elif known["server"] != self._api.server:
            raise GpuflowError(
                f"The job is at {known['server']}, but the kubeconfig leads to {self._api.server}"
            )
        return job

    def _pods(self) -> list[Object]:
        own = f"{RUN_TAG}={self._cluster.id},batch.kubernetes.io/job-name={self.name}"
        return self._api.find("pods", labelSelector=own)

    def _waiting(self, job: Object, pods: list[Object]) -> Status:
        pending = [pod for pod in pods if pod["status"]["phase"] == "Pending"]
        selectors = (
            f"involvedObject.uid={each['metadata']['uid']}" for each in (job, *pending[:1])
        )
        events = [e for each in selectors for e in self._api.find("events", fieldSelector=each)]
        if job["spec"].get("suspend"):
            reason = why_suspended(self._api, job)
        else:
            reason = state.why_waiting(job, pods, events)
        may_wait = bool(self._cluster.settings["create_timeout"]) or self._has_fitted
        is_troubled = state.hopeless(reason, events, True, may_wait)
        self._troubled_at = min(self._troubled_at, clock.monotonic()) if is_troubled else math.inf
        has_lasted = clock.monotonic() - self._troubled_at > PATIENCE_SECONDS
        if error := state.hopeless(reason, events, has_lasted, may_wait):
            return Status("failed", "unable to start", error)
        return Status("waiting", f"waiting: {reason}")

    def _delete(self) -> str:
        """Begin to delete the Job, and return the names of what is left of it."""
        if job := self._find_job():
            self._api.delete("jobs", self.name, propagationPolicy="Background")
        self._forget_silent(pods := self._pods())
        return ", ".join(each["metadata"]["name"] for each in filter(None, [job, *pods]))

    def _forget_silent(self, pods: list[Object]) -> None:
        """Give up pods whose nodes are away, since their Job would otherwise never end."""
        for each in (pod["metadata"] for pod in pods if "deletionTimestamp" in pod["metadata"]):
            late = clock.now() - datetime.fromisoformat(each["deletionTimestamp"]).timestamp()
            if late > _SILENT_SECONDS:
                note(f"The node of {each['name']} does not answer, so that pod is given up")
                self._api.delete("pods", each["name"], gracePeriodSeconds="0")

    def _prepare_bucket(self, launch: Launch) -> None:
        """Write what the pods cannot find out, since they may not list the bucket."""
        sizes, attempt = sizes_for(self._store, launch), launch.keys.attempt
        self._store.write(f"{attempt}/{ticket.SIZES}", json.dumps(sizes).encode())
        # To those who may not list, S3 does not admit that a key is absent.
        self._store.write(heartbeat_key(attempt, launch.nodes[0].name), b"")

    def _new_grant(self, launch: Launch) -> bytes:
        own, cluster = launch.keys.scope, self._cluster
        scope = Scope([*own.readable, f"{launch.keys.attempt}/"], own.writable)
        grant = grant_for(self._store, cluster.settings, scope, cluster.deadline or math.inf)
        cluster.state.pop("renew", None)
        if grant.expires_at < launch.stop_at:
            half_its_life = (grant.expires_at - clock.now()) / 2
            cluster.state["renew"] = clock.now() + max(_RENEW_SECONDS, half_its_life)
        return json.dumps(asdict(grant)).encode()

    def _renew_grant(self, attempt_key: str) -> None:
        """Put a new grant in the Secret, where the pods see it within a minute or two."""
        try:
            launch = Launch.load(self._store.read(f"{attempt_key}/{LAUNCH}") or b"")
            data = _encoded({ticket.GRANT: self._new_grant(launch)})
            self._api.patch("secrets", self.name, {"data": data})
        except GpuflowError as error:
            self._cluster.state["renew"] = clock.now() + _RENEW_SECONDS
            note(f"The pods' access to the store could not be renewed: {error}")


def _encoded(files: dict[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(content).decode() for name, content in files.items()}
