"""Asks Google who the user is, and what they may do in a project."""

from __future__ import annotations

import google.auth
from google.auth.transport.requests import Request

from gpuflow.core.store.gcs import google_call
from gpuflow.infra.targets.billing.vendor import SignIn

SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def google_sign_in() -> SignIn:
    credentials = google.auth.default(scopes=SCOPES)[0]
    credentials.refresh(Request())
    who = getattr(credentials, "service_account_email", "the application default credentials")
    return SignIn(f"{who}, which the SDK renews")


def granted(project: str, permissions: list[str]) -> dict[str, bool]:
    url = f"https://cloudresourcemanager.googleapis.com/v1/projects/{project}:testIamPermissions"
    held = google_call("POST", url, {"permissions": permissions}).get("permissions", ())
    return {name: name in held for name in permissions}


def quota_page(project: str) -> str:
    return f"https://console.cloud.google.com/iam-admin/quotas?project={project}"
