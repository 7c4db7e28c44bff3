"""Manages the service account of a run's machines, which has no role in the project."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from urllib.parse import quote

from gpuflow.core.clock import Polls
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.job.clouds import OWN_TAG_PREFIX
from gpuflow.core.store.gcs import google_call
from gpuflow.infra.targets.billing.vendor import CloudResource

KIND = "service account"
_API = "https://iam.googleapis.com/v1/projects"
_ACT_AS = "iam.serviceAccounts.actAs"
# Google may take a minute to know a new account.
_KNOWN_AFTER_SECONDS = 80


def create(project: str, tags: Mapping[str, str]) -> str:
    """Create a service account for the machines, and return its email address."""
    about = {"displayName": "gpuflow", "description": json.dumps(dict(tags))}
    request = {"accountId": OWN_TAG_PREFIX + secrets.token_hex(8), "serviceAccount": about}
    email = str(google_call("POST", f"{_API}/{project}/serviceAccounts", request)["email"])
    test = f"{_API}/{project}/serviceAccounts/{email}:testIamPermissions"
    for _ in Polls(4, _KNOWN_AFTER_SECONDS):
        with suppress(GpuflowError):
            if google_call("POST", test, {"permissions": [_ACT_AS]}).get("permissions"):
                return email
            break
    raise GpuflowError(f"You lack {_ACT_AS} on a new service account")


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
