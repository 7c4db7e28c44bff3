"""Submits, lists and cancels custom jobs in one region, through google-cloud-aiplatform."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

from google.api_core.exceptions import BadRequest, NotFound
from google.cloud import aiplatform_v1

from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.run.cluster import Place
from gpuflow.core.store.gcs import google_call
from gpuflow.infra.targets.base import Status
from gpuflow.infra.targets.billing.google import google_sign_in, granted
from gpuflow.infra.targets.billing.vendor import CloudResource, Quota, SignIn
from gpuflow.infra.targets.schedulers.managed.contract import PlatformJob
from gpuflow.infra.targets.schedulers.vertex.errors import ERRORS
from gpuflow.infra.targets.schedulers.vertex.preflight import training_quotas

_SECONDS = 60
_READER = "roles/secretmanager.secretAccessor"
# Any other state is waited out, and so is a paused job, which may run again.
_PHASES: dict[str, Literal["running", "succeeded", "failed", "cancelled"]] = {
    **dict.fromkeys(("RUNNING", "UPDATING"), "running"),
    **dict.fromkeys(("FAILED", "EXPIRED", "PARTIALLY_SUCCEEDED"), "failed"),
    "SUCCEEDED": "succeeded",
    "CANCELLED": "cancelled",
}


class CloudAccount:
    def __init__(self, place: Place) -> None:
        self.place = place
        self._parent = f"projects/{place['project']}/locations/{place['region']}"
        project = place["project"]
        self._secrets = f"https://secretmanager.googleapis.com/v1/projects/{project}/secrets"
        options = {"api_endpoint": f"{place['region']}-aiplatform.googleapis.com"}
        self._jobs = aiplatform_v1.JobServiceClient(transport="rest", client_options=options)

    def sign_in(self) -> SignIn:
        return google_sign_in()

    def permissions(self, target: Any, zone: str, known: Mapping[str, str]) -> dict[str, bool]:
        needed = [f"aiplatform.customJobs.{verb}" for verb in ("create", "get", "cancel")]
        return granted(self.place["project"], needed)

    def quotas(self, target: Any, zone: str, known: Mapping[str, str]) -> list[Quota]:
        return training_quotas(target, zone)

    def look_up(self, target: Any, zone: str) -> dict[str, str]:
        return {}

    def submit(self, request: dict[str, Any]) -> str:
        message = aiplatform_v1.CreateCustomJobRequest.from_json(json.dumps(request))
        try:
            return str(self._jobs.create_custom_job(message, timeout=_SECONDS).name)
        except (BadRequest, NotFound) as error:
            raise ERRORS.classify(
                f"vertex {self.place['region']}", str(error), GpuflowError
            ) from None

    def submitted(self, tags: Mapping[str, str]) -> str | None:
        return next((str(job.name) for job in self._list(tags)), None)

    def status(self, job_id: str) -> PlatformJob:
        try:
            return self._describe(self._jobs.get_custom_job(name=job_id, timeout=_SECONDS))
        except NotFound:
            return PlatformJob(Status("cancelled", "deleted"))

    def store_secret(self, name: str, content: str, target: Any, until: float) -> None:
        """Store the secret in Secret Manager. It expires at `until`, even with no teardown."""
        secret = {
            "replication": {"userManaged": {"replicas": [{"location": self.place["region"]}]}},
            "expireTime": f"{datetime.fromtimestamp(until, UTC):%Y-%m-%dT%H:%M:%SZ}",
        }
        reader = {"role": _READER, "members": [f"serviceAccount:{target.service_account}"]}
        payload = {"data": base64.b64encode(content.encode()).decode()}
        try:
            google_call("POST", f"{self._secrets}?secretId={name}", secret)
            policy = {"policy": {"bindings": [reader]}}
            google_call("POST", f"{self._secrets}/{name}:setIamPolicy", policy)
            google_call("POST", f"{self._secrets}/{name}:addVersion", {"payload": payload})
        except TryAgain:
            raise
        except GpuflowError as error:
            raise GpuflowError(
                f"The job's secrets cannot be stored: {error}\nEnable the Secret Manager API, and "
                "see that you have the role Secret Manager Admin in the project."
            ) from None

    def delete_secret(self, name: str) -> None:
        # One that cannot be deleted bills next to nothing, and expires by itself.
        with suppress(GpuflowError):
            google_call("DELETE", f"{self._secrets}/{name}")

    def find(self, tag: str, value: str, only_instances: bool = False) -> list[CloudResource]:
        jobs = ((job, self._describe(job).status) for job in self._list({tag: value}))
        return [
            CloudResource("job", job.name, dict(job.labels), True, _going(status))
            for job, status in jobs
            if not status.has_ended
        ]

    def delete(self, found: CloudResource) -> None:
        self._jobs.cancel_custom_job(name=found.id, timeout=_SECONDS)

    def _list(self, tags: Mapping[str, str]) -> list[Any]:
        wanted = " AND ".join(f'labels.{key}="{value}"' for key, value in tags.items())
        request = {"parent": self._parent, "filter": wanted, "page_size": 100}
        jobs = self._jobs.list_custom_jobs(request, timeout=_SECONDS)
        return [job for job in jobs if tags.items() <= dict(job.labels).items()]

    def _describe(self, job: Any) -> PlatformJob:
        # A state that is newer than the SDK comes as a bare number.
        state = getattr(job.state, "name", str(job.state)).removeprefix("JOB_STATE_")
        page = f"locations/{self.place['region']}/training/{job.name.rpartition('/')[2]}"
        link = (
            f"https://console.cloud.google.com/ai/platform/{page}?project={self.place['project']}"
        )
        status = Status(_PHASES.get(state, "waiting"), state)
        return PlatformJob(status, job.error.message, {"console": link})


def _going(status: Status) -> Literal["going", "ready"]:
    return "going" if status.text == "CANCELLING" else "ready"
