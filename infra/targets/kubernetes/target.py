"""Creates, follows and deletes one Indexed Job."""

from __future__ import annotations

import asyncio
import base64
import json
import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from functools import cached_property
from typing import Any

from gpuflow.core.concurrency import to_the_end
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.job.environment import registry_auth
from gpuflow.core.progress import note
from gpuflow.core.units import duration
from gpuflow.infra.remote.commands import runner_archive
from gpuflow.infra.remote.node import Shell
from gpuflow.infra.targets.access import hand_over
from gpuflow.infra.targets.cloud.contract import RUN_TAG
from gpuflow.infra.targets.kubernetes import manifest, state
from gpuflow.infra.targets.kubernetes.api import Namespace
from gpuflow.infra.targets.kubernetes.grants import grant_for
from gpuflow.infra.targets.kubernetes.manifest import Manifest, Object
from gpuflow.infra.targets.kubernetes.shell import PodShell
from gpuflow.infra.targets.queued.target import QueuedJob, QueueState, node_name
from gpuflow.training.formats import ticket
from gpuflow.training.formats.grant import Scope
from gpuflow.training.formats.launch import ARCHIVE, LAUNCH, Launch

# For so long, a reason for waiting may pass: a registry's fault, or an autoscaler's first look.
PATIENCE_SECONDS = 60.0
# A pod that stays for so long after its grace period is on a node that has gone silent.
_SILENT_SECONDS = 30
_DELETE_SECONDS = manifest.GRACE_SECONDS + 120
_RENEW_SECONDS = 60
_CORES_PER_GPU = 4


class KubernetesJob(QueuedJob):
    """The state has the `context`, `namespace` and `server`, and when to `renew` its grant."""

    poll_seconds = 2.0
    _seen_at, _troubled_at = -math.inf, math.inf

    @property
    def _can_restart(self) -> bool:  # type: ignore[override]
        return self._store.is_folder

    @cached_property
    def _api(self) -> Namespace:
        return Namespace(self._cluster.settings | self._cluster.state)

    async def _locate(self) -> dict[str, Any]:
        api = await to_the_end(lambda: self._api)
        return {"context": api.context, "namespace": api.name, "server": api.server}

    async def _stage(self, launch: Launch, secrets: dict[str, str]) -> list[Object]:
        cluster, own = self._cluster, launch.keys
        made = Manifest(self._job, self._config, cluster.id, self._name, cluster.seconds_left)
        location = manifest.STORE_MOUNT if self._config.claim else self._store.location
        # A pod sees all of its node's cores, and threads for all would slow everybody there.
        cores = self._config.cpus or _CORES_PER_GPU * self._config.gpus or 1
        told = ticket.Ticket(own.attempt, location, made.leader, cores, secrets)
        files = {ARCHIVE: runner_archive(), ticket.TICKET: json.dumps(asdict(told)).encode()}
        if not self._config.claim:
            files[ticket.GRANT] = await to_the_end(self._new_grant, launch)
            await to_the_end(self._open_bucket, launch)
        if auth := registry_auth(self._job.environment, secrets):
            files[manifest.LOGIN] = auth.encode()
        return [made.secret(_encoded(files)), made.indexed_job()]

    async def _send(self, request: list[Object]) -> None:
        # The Secret is first, as pods that wait for one would hold their GPUs.
        for made in request:
            await to_the_end(self._api.ensure, made)
        await self._ask()

    async def _ask(self) -> QueueState | None:
        if (job := await asyncio.to_thread(self._find_job)) is None or "deletionTimestamp" in job[
            "metadata"
        ]:
            # Later, it may be its own clean-up that has deleted it.
            if time.time() - self._seen_at > manifest.TTL_SECONDS:
                return None
            error = GpuflowError(f"The job {self._name} was deleted outside gpuflow")
            return QueueState("cancelled", "deleted", error)
        if self._cluster.job_id is None:
            await to_the_end(self._complete, job["metadata"]["uid"])
        pods = await asyncio.to_thread(self._pods)
        await asyncio.to_thread(self._forget_silent, pods)
        if job["status"].get("failed"):
            await to_the_end(self._journals.read_on)
        if ended := state.ended(job, pods, self._journals.nodes):
            self._seen_at = -math.inf
            return ended
        self._seen_at = time.time()
        if state.is_running(job, pods):
            self._troubled_at = math.inf
            return QueueState("running", "running")
        return await asyncio.to_thread(self._waiting, job, pods)

    async def _look(self) -> QueueState:
        found = await super()._look()
        if not found.has_ended and time.time() > self._cluster.state.get("renew", math.inf):
            await to_the_end(self._renew_grant)
        return found

    async def _stop(self) -> None:
        api, name, deadline = self._api, self._name, time.monotonic() + _DELETE_SECONDS
        while left := await to_the_end(self._delete):
            if time.monotonic() > deadline:
                raise TryAgain(f"After {duration(_DELETE_SECONDS)}, {api} still has {left}")
            await asyncio.sleep(0.5)
        # Only now, as the pods read their grant from it. The Job may never have come to own them.
        for kind in ("services", "secrets"):
            await to_the_end(api.delete, kind, name)

    async def _shells(self, folders: dict[int, str]) -> Sequence[Shell]:
        pods = {state.rank_of(pod): pod for pod in await asyncio.to_thread(self._pods)}
        return [
            PodShell(node_name(rank), folder, self._api, pods[rank]["metadata"]["name"])
            for rank, folder in folders.items()
            if rank in pods
        ]

    def _find_job(self) -> Object | None:
        """That another cluster lacks it proves nothing."""
        job, known = self._api.get("jobs", self._name), self._cluster.state
        if job:
            known["server"] = self._api.server
        elif known["server"] != self._api.server:
            raise GpuflowError(
                f"The job is at {known['server']}, but the kubeconfig leads to {self._api.server}"
            )
        return job

    def _pods(self) -> list[Object]:
        own = f"{RUN_TAG}={self._cluster.id},batch.kubernetes.io/job-name={self._name}"
        return self._api.find("pods", labelSelector=own)

    def _complete(self, uid: str) -> None:
        """From here on, Kubernetes removes all of it with the Job."""
        self._api.patch("secrets", self._name, {"metadata": manifest.owned_by(self._name, uid)})
        self._api.ensure(manifest.service(self._name, self._cluster.id, uid))
        self._adopt(self._name)

    def _waiting(self, job: Object, pods: list[Object]) -> QueueState:
        pending = [pod for pod in pods if pod["status"]["phase"] == "Pending"]
        events = [
            event
            for each in (job, *pending[:1])
            for event in self._api.find(
                "events", fieldSelector=f"involvedObject.uid={each['metadata']['uid']}"
            )
        ]
        reason, may_wait = (
            state.why_waiting(job, pods, events),
            bool(self._cluster.settings["create_timeout"]),
        )
        is_troubled = state.hopeless(reason, events, True, may_wait)
        self._troubled_at = min(self._troubled_at, time.monotonic()) if is_troubled else math.inf
        has_lasted = time.monotonic() - self._troubled_at > PATIENCE_SECONDS
        if error := state.hopeless(reason, events, has_lasted, may_wait):
            return QueueState("failed", "unable to start", error)
        return QueueState("waiting", f"waiting: {reason}")

    def _delete(self) -> str:
        """Names what is left."""
        if job := self._find_job():
            self._api.delete("jobs", self._name, propagationPolicy="Background")
        self._forget_silent(pods := self._pods())
        return ", ".join(f"{each['metadata']['name']}" for each in filter(None, [job, *pods]))

    def _forget_silent(self, pods: list[Object]) -> None:
        """Such a pod would stay for as long as its node is away, and its Job would never end."""
        for each in (pod["metadata"] for pod in pods if "deletionTimestamp" in pod["metadata"]):
            late = time.time() - datetime.fromisoformat(each["deletionTimestamp"]).timestamp()
            if late > _SILENT_SECONDS:
                note(f"The node of {each['name']} does not answer, so that pod is given up")
                self._api.delete("pods", each["name"], gracePeriodSeconds="0")

    def _open_bucket(self, launch: Launch) -> None:
        sizes, attempt = hand_over(self._store, launch), launch.keys.attempt
        self._store.write(f"{attempt}/{ticket.SIZES}", json.dumps(sizes).encode())
        self._store.write(ticket.starts_key(attempt), b"")

    def _new_grant(self, launch: Launch) -> bytes:
        own, cluster = launch.keys.scope, self._cluster
        scope = Scope([*own.readable, f"{launch.keys.attempt}/"], own.writable)
        grant = grant_for(self._store, cluster.settings, scope, cluster.deadline or math.inf)
        cluster.state.pop("renew", None)
        if grant.expires_at < launch.stop_at:
            cluster.state["renew"] = time.time() + max(
                _RENEW_SECONDS, (grant.expires_at - time.time()) / 2
            )
        return json.dumps(asdict(grant)).encode()

    def _renew_grant(self) -> None:
        """The pods see the Secret's new content within a minute or two."""
        try:
            launch = Launch.load(self._store.read(f"{self._attempt_key}/{LAUNCH}") or b"")
            data = _encoded({ticket.GRANT: self._new_grant(launch)})
            self._api.patch("secrets", self._name, {"data": data})
        except GpuflowError as error:
            self._cluster.state["renew"] = time.time() + _RENEW_SECONDS
            note(f"The pods' access to the store could not be renewed: {error}")


def _encoded(files: dict[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(content).decode() for name, content in files.items()}
