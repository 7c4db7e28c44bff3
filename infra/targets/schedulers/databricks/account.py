"""Submits, lists and ends a workspace's runs and clusters, through databricks-sdk."""

from __future__ import annotations

import io
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from databricks.sdk import errors
from databricks.sdk.service import compute, jobs

from gpuflow.core.errors import GpuflowError
from gpuflow.core.job.managed import DatabricksTarget
from gpuflow.core.run.cluster import Place
from gpuflow.core.store.databricks import workspace
from gpuflow.infra.targets.base import Status
from gpuflow.infra.targets.billing.vendor import CloudResource, Quota, SignIn, State
from gpuflow.infra.targets.schedulers.databricks.errors import ERRORS
from gpuflow.infra.targets.schedulers.databricks.request import run_name, tags_in
from gpuflow.infra.targets.schedulers.managed.contract import PlatformJob
from gpuflow.training.formats.ticket import SECRETS

_ENDED = ("TERMINATED", "SKIPPED", "INTERNAL_ERROR")
# Longer than any run's life.
_LOOK_BACK_SECONDS = 101 * 86400
_SHOWN_CHARACTERS = 2000


class CloudAccount:
    def __init__(self, place: Place) -> None:
        self._client = workspace(place["host"], place["profile"])
        self.place = place | {"host": self._client.config.host}

    def sign_in(self) -> SignIn:
        return SignIn(f"{self._client.current_user.me().user_name} at {self.place['host']}")

    def permissions(
        self, target: DatabricksTarget, zone: str, known: Mapping[str, str]
    ) -> dict[str, bool]:
        """Try writing to the volume. Only admins can look up who may create clusters."""
        probe = f"{target.volume.rstrip('/')}/gpuflow-probe-{uuid.uuid4().hex}"
        try:
            self._client.files.upload(probe, io.BytesIO(), overwrite=True)
        except errors.PermissionDenied:
            return {f"WRITE VOLUME on {target.volume}": False}
        self._client.files.delete(probe)
        return {f"WRITE VOLUME on {target.volume}": True}

    def quotas(self, target: DatabricksTarget, zone: str, known: Mapping[str, str]) -> list[Quota]:
        """Return nothing, since Databricks does not show its cloud account's quotas."""
        return []

    def look_up(self, target: DatabricksTarget, zone: str) -> dict[str, str]:
        try:
            self._client.files.get_directory_metadata("/".join(target.volume.split("/")[:5]))
        except errors.NotFound:
            raise GpuflowError(
                f"target.volume: {target.volume} does not exist. Create it."
            ) from None
        if not target.has_own_cluster:
            self._check_cluster(target)
        host, user = self.place["host"], self._client.current_user.me().user_name
        if target.cluster != "all_purpose":
            return {"user": user}
        # Pulumi's provider is given the host, and so has to be told where the sign-in is.
        profile = workspace(host, self.place["profile"]).config.profile
        return {"host": host, "user": user, "profile": profile or ""}

    def submit(self, request: dict[str, Any]) -> str:
        tasks = [jobs.SubmitTask.from_dict(task) for task in request["tasks"]]
        try:
            return str(self._client.jobs.submit(**request | {"tasks": tasks}).run_id)
        except (errors.BadRequest, errors.NotFound) as error:
            raise ERRORS.classify("databricks", str(error), GpuflowError) from None

    def submitted(self, tags: Mapping[str, str]) -> str | None:
        since = int((time.time() - _LOOK_BACK_SECONDS) * 1000)
        runs = self._client.jobs.list_runs(run_type=jobs.RunType.SUBMIT_RUN, start_time_from=since)
        return next((str(run.run_id) for run in runs if run.run_name == run_name(tags)), None)

    def status(self, job_id: str) -> PlatformJob:
        run = self._client.jobs.get_run(int(job_id))
        state, result = _name(run.state.life_cycle_state), _name(run.state.result_state)
        links = {"run page": run.run_page_url}
        for task in run.tasks or ():
            if cluster := task.cluster_instance and task.cluster_instance.cluster_id:
                links["cluster"] = f"{self.place['host']}/compute/clusters/{cluster}"
        if state not in _ENDED:
            # The run as a whole is RUNNING while its task still waits for the cluster.
            states = [_name(task.state.life_cycle_state) for task in run.tasks or () if task.state]
            shown = next(iter(states), state) if state == "RUNNING" else state
            status = Status("running" if shown == "RUNNING" else "waiting", shown)
            return PlatformJob(status, links=links)
        if result == "SUCCESS":
            return PlatformJob(Status("succeeded", result), links=links)
        if result == "CANCELED":
            return PlatformJob(Status("cancelled", result), links=links)
        return PlatformJob(Status("failed", result or state), self._reason(run), links)

    def store_secret(self, name: str, content: str, target: Any, until: float) -> None:
        """Store the secret in a new scope, which only admins and the job's user can read."""
        self._client.secrets.create_scope(name)
        self._client.secrets.put_secret(name, SECRETS, string_value=content)

    def delete_secret(self, name: str) -> None:
        with suppress(errors.NotFound):
            self._client.secrets.delete_scope(name)

    def find(self, tag: str, value: str, only_instances: bool = False) -> list[CloudResource]:
        found = []
        for run in self._client.jobs.list_runs(active_only=True, run_type=jobs.RunType.SUBMIT_RUN):
            tags, phase = tags_in(run.run_name or ""), _phase(_name(run.state.life_cycle_state))
            found.append(CloudResource("job", str(run.run_id), tags, True, phase))
        for each in self._client.clusters.list(page_size=100):
            is_jobs = each.cluster_source == compute.ClusterSource.JOB
            tags, bills = each.custom_tags or {}, _name(each.state) != "TERMINATED"
            # A job's cluster cannot be deleted or started again, and stays listed for a month.
            if bills or not is_jobs:
                phase = _phase(_name(each.state)) if is_jobs else "ready"
                found.append(CloudResource("cluster", each.cluster_id, tags, bills, phase, is_jobs))
        return [each for each in found if each.tags.get(tag) == value]

    def delete(self, found: CloudResource) -> None:
        if found.kind == "job":
            self._client.jobs.cancel_run(int(found.id))
        elif found.detail:
            self._client.clusters.delete(found.id)
        else:
            self._client.clusters.permanent_delete(found.id)

    def _check_cluster(self, target: DatabricksTarget) -> None:
        try:
            cluster = self._client.clusters.get(target.cluster)
        except (errors.NotFound, errors.BadRequest):
            raise GpuflowError(
                f"target.cluster: there is no cluster {target.cluster}. Give an id, or job or "
                "all_purpose."
            ) from None
        workers = (cluster.autoscale.min_workers if cluster.autoscale else cluster.num_workers) or 0
        if not target.single_node and workers < target.nodes:
            raise GpuflowError(
                f"target.nodes is {target.nodes}, and the cluster {target.cluster} is sure to have "
                f"{workers} workers. Lower it, or set target.single_node to train on its driver."
            )

    def _reason(self, run: Any) -> str:
        details = run.status and run.status.termination_details
        said = [
            details and _name(details.code),
            details and details.message,
            run.state.state_message,
        ]
        for task in run.tasks or ():
            with suppress(errors.DatabricksError):
                # It takes the task's id, and not the run's.
                said.append(self._client.jobs.get_run_output(task.run_id).error)
        return " ".join(dict.fromkeys(filter(None, said)))[:_SHOWN_CHARACTERS]


def _name(state: Any) -> str:
    return str(state.value) if state else ""


def _phase(state: str) -> State:
    return "going" if state == "TERMINATING" else "ready"
