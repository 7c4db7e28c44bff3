"""Lets nodes read from a gs:// store, also with credentials that have no key to sign URLs with."""

from __future__ import annotations

import json
import time
from functools import lru_cache
from urllib.parse import quote

import google.auth
from google.auth import downscoped
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import Request

from gpuflow.core.errors import GpuflowError

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_REUSED_SECONDS = 600


def token_url(url: str) -> str:
    """With a token that can read the file's folder and nothing else, for up to an hour."""
    bucket, _, name = url.partition("://")[2].partition("/")
    token = _token(bucket, name.rpartition("/")[0], int(time.time() // _REUSED_SECONDS))
    objects = f"https://storage.googleapis.com/storage/v1/b/{bucket}/o"
    return f"{objects}/{quote(name, '')}?alt=media&access_token={quote(token, '')}"


@lru_cache(maxsize=8)
def _token(bucket: str, prefix: str, _period: int) -> str:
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
        raise GpuflowError(f"Google gave no token for gs://{bucket}/{prefix}: {error}") from None
    return str(narrowed.token)
