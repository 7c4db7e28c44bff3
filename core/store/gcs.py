"""Lets nodes read from a gs:// store, also with credentials that have no key to sign URLs with."""

from __future__ import annotations

import json
from urllib.parse import quote

import google.auth
from google.auth import downscoped
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import Request

from gpuflow.core.errors import GpuflowError

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def token_urls(folder: str, names: list[str]) -> dict[str, str]:
    """With a token that can read this folder and nothing else, for up to an hour."""
    bucket, _, prefix = folder.partition("://")[2].partition("/")
    start = json.dumps(f"projects/_/buckets/{bucket}/objects/{prefix}/")
    rule = downscoped.AccessBoundaryRule(
        f"//storage.googleapis.com/projects/_/buckets/{bucket}",
        ["inRole:roles/storage.objectViewer"],
        downscoped.AvailabilityCondition(f"resource.name.startsWith({start})"),
    )
    try:
        own = google.auth.default(scopes=_SCOPES)[0]
        narrowed = downscoped.Credentials(own, downscoped.CredentialAccessBoundary([rule]))
        narrowed.refresh(Request())
    except GoogleAuthError as error:
        raise GpuflowError(f"Google gave no token for {folder}: {error}") from None
    objects = f"https://storage.googleapis.com/storage/v1/b/{bucket}/o"
    query = f"alt=media&access_token={quote(narrowed.token, '')}"
    return {name: f"{objects}/{quote(f'{prefix}/{name}', '')}?{query}" for name in names}
