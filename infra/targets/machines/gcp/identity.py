"""Manages the service account of a run's machines, which has no role in the project."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from gpuflow.core.clock import Polls
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.job.clouds import OWN_TAG_PREFIX
from gpuflow.core.progress import note
from gpuflow.core.store.gcs import GoogleRefusal, google_call
from gpuflow.infra.targets.billing.google import is_disabled
from gpuflow.infra.targets.billing.vendor import CloudResource

KIND = "service account"
_API = "https://iam.googleapis.com/v1/projects"
_ACT_AS = "iam.serviceAccounts.actAs"
# Google may take a minute to know a new account.
_KNOWN_AFTER_SECONDS, _POLL_SECONDS = 80, 4
# And some minutes to know that an API is enabled.
_ENABLED_AFTER_SECONDS = 300
_SERVICE = "iam.googleapis.com"


def create(project: str, tags: Mapping[str, str]) -> str:
    """Create a service account for the machines, and return its email address."""
    about = {"displayName": "gpuflow", "description": json.dumps(dict(tags))}
    request = {"accountId": OWN_TAG_PREFIX + secrets.token_hex(8), "serviceAccount": about}
    email = str(_with_api(project, f"{_API}/{project}/serviceAccounts", request)["email"])
    test = f"{_API}/{project}/serviceAccounts/{email}:testIamPermissions"
    for _ in Polls(_POLL_SECONDS, _KNOWN_AFTER_SECONDS):
        # Of an account that it does not know yet, Google may say that we have no permissions.
        with suppress(GpuflowError):
            if google_call("POST", test, {"permissions": [_ACT_AS]}).get("permissions"):
                return email
    raise GpuflowError(f"You lack {_ACT_AS} on a new service account")


def _with_api(project: str, url: str, request: dict[str, Any]) -> dict[str, Any]:
    """Post a request to the IAM API, and enable that if it is off, as in a new project."""
    has_enabled = False
    for _ in Polls(_POLL_SECONDS, _ENABLED_AFTER_SECONDS):
        try:
            return google_call("POST", url, request)
        except GoogleRefusal as refusal:
            if not is_disabled(refusal):
                raise
        if not has_enabled:
            note(f"Enabling {_SERVICE} in {project}, for the machines' service account")
            services = f"https://serviceusage.googleapis.com/v1/projects/{project}/services"
            try:
                google_call("POST", f"{services}/{_SERVICE}:enable", {})
            except GoogleRefusal:
                break
            has_enabled = True
    raise GpuflowError(
        f"The IAM API is off. Run `gcloud services enable {_SERVICE} --project {project}`."
    )


def listed(project: str) -> Iterator[CloudResource]:
    """Yield our service accounts, or none if listing is denied. They are free, and expire."""
    token: str | None = ""
    while token is not None:
        try:
            page = google_call("GET", f"{_API}/{project}/serviceAccounts?pageToken={quote(token)}")
        except TryAgain:
            raise
        except GpuflowError:
            return
        token = page.get("nextPageToken") or None
        for each in page.get("accounts", ()):
            with suppress(ValueError, TypeError, KeyError):
                yield CloudResource(KIND, each["email"], dict(json.loads(each["description"])))


def delete(project: str, email: str) -> None:
    try:
        google_call("DELETE", f"{_API}/{project}/serviceAccounts/{email}")
    except GpuflowError as error:
        # A listing may lag behind an earlier delete.
        raise TryAgain(str(error)) from None
