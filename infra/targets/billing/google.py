"""Asks Google who the user is, and what they may do in a project."""

from __future__ import annotations

import google.auth
from google.auth.transport.requests import Request

from gpuflow.core.errors import GpuflowError
from gpuflow.core.store.gcs import GoogleRefusal, google_call
from gpuflow.infra.targets.billing.vendor import SignIn

SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def google_sign_in() -> SignIn:
    credentials = google.auth.default(scopes=SCOPES)[0]
    credentials.refresh(Request())
    if account := getattr(credentials, "service_account_email", None):
        return SignIn(f"{account}, which the SDK renews")
    # An organisation may end a person's session, by default after 16 hours.
    return SignIn("your own login", is_temporary=True)


def is_disabled(refusal: GoogleRefusal) -> bool:
    """Return whether an API is off in the project."""
    return any(
        sign in str(refusal) for sign in ("SERVICE_DISABLED", "has not been used in project")
    )


def granted(project: str, permissions: list[str]) -> dict[str, bool]:
    url = f"https://cloudresourcemanager.googleapis.com/v1/projects/{project}:testIamPermissions"
    try:
        held = google_call("POST", url, {"permissions": permissions}).get("permissions", ())
    except GoogleRefusal as refusal:
        if not is_disabled(refusal):
            raise
        command = f"gcloud services enable cloudresourcemanager.googleapis.com --project {project}"
        raise GpuflowError(f"the Resource Manager API is off. Run `{command}`.") from None
    return {name: name in held for name in permissions}


def quota_page(project: str) -> str:
    return f"https://console.cloud.google.com/iam-admin/quotas?project={project}"
