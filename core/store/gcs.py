"""Grants nodes a part of a gs:// store: by a narrowed token, or to their own service account."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import google.auth
import requests
from google.auth import downscoped
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import AuthorizedSession, Request

from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.training.formats.grant import Grant, Scope

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_REUSED_SECONDS = 600
_READER, _WRITER = "roles/storage.objectViewer", "roles/storage.objectUser"
_TITLE = "gpuflow until "
_OWN_ACCOUNT = re.compile(r"gpuflow-[0-9a-f]{16}@")


def token_url(url: str) -> str:
    """Return a URL whose token can read only the file's folder, for up to an hour."""
    folder, _, name = url.partition("://")[2].rpartition("/")
    grant = _reading_grant(folder, int(time.time() // _REUSED_SECONDS))
    bucket, _, key = f"{folder}/{name}".partition("/")
    objects = f"https://storage.googleapis.com/storage/v1/b/{bucket}/o"
    token = quote(grant.credentials["token"], "")
    return f"{objects}/{quote(key, '')}?alt=media&access_token={token}"


@lru_cache(maxsize=8)
def _reading_grant(path: str, _period: int) -> Grant:
    return downscoped_grant(path, Scope([""], []))


def downscoped_grant(path: str, scope: Scope) -> Grant:
    """Narrow the user's token to a scope in `path`, a bucket's folder. It lasts up to an hour."""
    bucket = f"//storage.googleapis.com/projects/_/buckets/{path.partition('/')[0]}"
    rules = [
        downscoped.AccessBoundaryRule(
            bucket, [f"inRole:{role}"], downscoped.AvailabilityCondition(names)
        )
        for role, names in _conditions(path, scope).items()
    ]
    with _explained(f"Google gave no token for gs://{path}"):
        own = google.auth.default(scopes=_SCOPES)[0]
        narrowed = downscoped.Credentials(own, downscoped.CredentialAccessBoundary(rules))
        narrowed.refresh(Request())
    expires_at = narrowed.expiry.replace(tzinfo=UTC).timestamp()
    return Grant("gcs", expires_at, _urls(path), {"token": narrowed.token})


def bound_grant(path: str, scope: Scope, until: float, account: str) -> Grant:
    """Grant an account access by conditional bindings on the bucket, and drop our expired ones.

    An account that we have made serves one run at a time, and loses what an earlier one had.
    """
    url = f"{_endpoint()}/storage/v1/b/{path.partition('/')[0]}/iam"
    ends = _timestamp(until)
    wanted = [
        {
            "role": role,
            "members": [f"serviceAccount:{account}"],
            "condition": {
                "title": _TITLE + ends,
                "expression": f'({names}) && request.time < timestamp("{ends}")',
            },
        }
        for role, names in _conditions(path, scope).items()
    ]
    policy = google_call("GET", f"{url}?optionsRequestedPolicyVersion=3")
    kept = [each for each in policy.get("bindings", []) if not _is_over(each)]
    if _OWN_ACCOUNT.match(account):
        kept = [each for each in kept if each in wanted or each["members"] != wanted[0]["members"]]
    if new := [each for each in wanted if each not in kept]:
        # The policy's etag makes this fail if another has changed it meanwhile.
        google_call("PUT", url, policy | {"version": 3, "bindings": kept + new})
    return Grant("gcs", until, _urls(path))


def google_call(method: str, url: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    """Call one of Google's REST APIs for which we use no SDK."""
    with _explained("Google cannot be asked"):
        session = AuthorizedSession(google.auth.default(scopes=_SCOPES)[0])
        response = session.request(method, url, json=body, timeout=60)
    if not response.ok:
        is_transient = response.status_code in (412, 429) or response.status_code >= 500
        said = " ".join(response.text.split())[:400]
        raise (TryAgain if is_transient else GpuflowError)(f"{method} {url} has failed: {said}")
    return dict(response.json())


def _conditions(path: str, scope: Scope) -> dict[str, str]:
    """Return, by IAM role, the condition that limits the role to the scope's objects."""
    bucket, *folder = path.split("/")
    top = "/".join(["projects/_/buckets", bucket, "objects", *folder, ""])
    return {
        role: " || ".join(
            f"resource.name.startsWith({json.dumps(top + start, ensure_ascii=False)})"
            for start in starts
        )
        for role, starts in ((_READER, scope.readable), (_WRITER, scope.writable))
        if starts
    }


def _is_over(binding: dict[str, Any]) -> bool:
    title = binding.get("condition", {}).get("title", "")
    is_orphaned = all(member.startswith("deleted:") for member in binding["members"])
    return bool(title.startswith(_TITLE) and (is_orphaned or title < _TITLE + _timestamp()))


def _timestamp(seconds: float | None = None) -> str:
    return f"{datetime.fromtimestamp(seconds or time.time(), UTC):%Y-%m-%dT%H:%M:%SZ}"


def _endpoint() -> str:
    """Return the Cloud Storage endpoint that gcsfs uses."""
    return os.environ.get("STORAGE_EMULATOR_HOST", "https://storage.googleapis.com")


def _urls(path: str) -> dict[str, str]:
    return {"": f"{_endpoint()}/{quote(path)}/"}


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (TransportError, requests.RequestException) as error:
        raise TryAgain(f"{what}: {error}") from None
    except GoogleAuthError as error:
        raise GpuflowError(f"{what}: {error}") from None
