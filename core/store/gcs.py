"""Grants nodes a part of a gs:// store: by a narrowed token, or to their own service account."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import google.auth
import requests
from google.auth import downscoped
from google.auth.exceptions import GoogleAuthError, RefreshError, TransportError
from google.auth.transport.requests import AuthorizedSession, Request

from gpuflow.core.clock import Polls
from gpuflow.core.errors import GpuflowError, SignInLapsed, TryAgain, describe
from gpuflow.core.renewal import renewal_for
from gpuflow.training.formats.grant import Grant, Scope
from gpuflow.training.formats.inputs import ReadAccess

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_REUSED_SECONDS = 600
_READER, _WRITER = "roles/storage.objectViewer", "roles/storage.objectUser"
_TITLE = "gpuflow until "
_OWN_ACCOUNT = re.compile(r"gpuflow-[0-9a-f]{16}@")
# Google gives two minutes as usual for a binding to hold everywhere, and seven or more as possible.
_SETTLE_SECONDS = 600
# Other runs change the policy too, and the bucket may not know a new account yet.
_POLICY_PAUSE_SECONDS, _POLICY_SECONDS = 2, 60
_Binding = dict[str, Any]


class GoogleRefusal(GpuflowError):
    def __init__(self, text: str, status: int) -> None:
        super().__init__(text)
        self.status = status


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


def read_access(path: str, only: str | None) -> ReadAccess:
    """Return a token that reads a bucket's folder, or only one file in it, for up to an hour."""
    conditions = _conditions(path, Scope([""], []))
    if only is not None:
        name = json.dumps(_resource_name(path) + only, ensure_ascii=False)
        conditions = {_READER: f"resource.name == {name}"}
    grant = _downscoped(path, conditions)
    # Without that encoding, an object that is stored compressed would not have its listed size.
    headers = {"authorization": f"Bearer {grant.credentials['token']}", "accept-encoding": "gzip"}
    return ReadAccess(grant.urls[""], headers=headers)


def downscoped_grant(path: str, scope: Scope) -> Grant:
    """Narrow the user's token to a scope in `path`, a bucket's folder. It lasts up to an hour."""
    return _downscoped(path, _conditions(path, scope))


def _downscoped(path: str, conditions: dict[str, str]) -> Grant:
    bucket = f"//storage.googleapis.com/projects/_/buckets/{path.partition('/')[0]}"
    rules = [
        downscoped.AccessBoundaryRule(
            bucket, [f"inRole:{role}"], downscoped.AvailabilityCondition(names)
        )
        for role, names in conditions.items()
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
    bucket, ends = path.partition("/")[0], _timestamp(until)
    about = google_call("GET", f"{buckets_url()}/{bucket}").get("iamConfiguration", {})
    if not about.get("uniformBucketLevelAccess", {}).get("enabled"):
        raise GpuflowError(
            f"gs://{bucket} takes no conditional bindings. Allow them with `gcloud storage buckets "
            f"update gs://{bucket} --uniform-bucket-level-access`."
        )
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

    def is_replaced(binding: _Binding) -> bool:
        return bool(_OWN_ACCOUNT.match(account)) and binding["members"] == wanted[0]["members"]

    _change_bindings(bucket, is_replaced, wanted)
    return Grant("gcs", until, _urls(path), settles_at=time.time() + _SETTLE_SECONDS)


def unbind(path: str, prefix: str) -> None:
    """Drop our bindings for keys below a prefix. A principal may have only 20 for one role."""
    start = json.dumps(_resource_name(path) + prefix, ensure_ascii=False)[:-1]

    def is_below(binding: _Binding) -> bool:
        return _is_ours(binding) and start in binding["condition"]["expression"]

    # Whoever may not read the policy has made no binding.
    with suppress(GoogleRefusal):
        _change_bindings(path.partition("/")[0], is_below, [])


def soft_delete_costs(bucket: str) -> str | None:
    """Return a warning if the bucket is known to keep deleted objects."""
    with suppress(GpuflowError):
        policy = google_call("GET", f"{buckets_url()}/{bucket}").get("softDeletePolicy", {})
        if days := int(policy.get("retentionDurationSeconds", 0)) // 86400:
            return (
                f"gs://{bucket} bills each replaced checkpoint for {days} more days. Stop that "
                f"with `gcloud storage buckets update gs://{bucket} --clear-soft-delete`."
            )
    return None


def _change_bindings(bucket: str, goes: Callable[[_Binding], bool], new: list[_Binding]) -> None:
    url = f"{buckets_url()}/{bucket}/iam"
    for _ in Polls(_POLICY_PAUSE_SECONDS, _POLICY_SECONDS):
        policy = google_call("GET", f"{url}?optionsRequestedPolicyVersion=3")
        before = policy.get("bindings", [])
        kept = [each for each in before if each in new or not (goes(each) or _is_over(each))]
        if (after := kept + [each for each in new if each not in kept]) == before:
            return
        try:
            # The policy's etag makes this fail if another has changed it meanwhile.
            google_call("PUT", url, policy | {"version": 3, "bindings": after})
            return
        except GoogleRefusal as refusal:
            if refusal.status != 412 and "does not exist" not in str(refusal):
                raise
            last = refusal
    raise TryAgain(str(last))


def google_call(method: str, url: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    """Call one of Google's REST APIs for which we use no SDK."""
    with _explained("Google cannot be asked"):
        session = AuthorizedSession(google.auth.default(scopes=_SCOPES)[0])
        response = session.request(method, url, json=body, timeout=60)
    if not response.ok:
        said = f"{method} {url} has failed: {' '.join(response.text.split())[:400]}"
        if response.status_code == 429 or response.status_code >= 500:
            raise TryAgain(said)
        raise GoogleRefusal(said, response.status_code)
    return dict(response.json())


def buckets_url() -> str:
    return f"{_endpoint()}/storage/v1/b"


def _resource_name(path: str) -> str:
    bucket, *folder = path.split("/")
    return "/".join(["projects/_/buckets", bucket, "objects", *folder, ""])


def _conditions(path: str, scope: Scope) -> dict[str, str]:
    """Return, by IAM role, the condition that limits the role to the scope's objects."""
    top = _resource_name(path)
    return {
        role: " || ".join(
            f"resource.name.startsWith({json.dumps(top + start, ensure_ascii=False)})"
            for start in starts
        )
        for role, starts in ((_READER, scope.readable), (_WRITER, scope.writable))
        if starts
    }


def _is_ours(binding: _Binding) -> bool:
    return bool(binding.get("condition", {}).get("title", "").startswith(_TITLE))


def _is_over(binding: _Binding) -> bool:
    is_orphaned = all(member.startswith("deleted:") for member in binding["members"])
    return _is_ours(binding) and (
        is_orphaned or binding["condition"]["title"] < _TITLE + _timestamp()
    )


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
        if isinstance(error, RefreshError) and (renewal := renewal_for(describe(error))):
            raise SignInLapsed(f"{what}: {error}\n{renewal}") from None
        raise GpuflowError(f"{what}: {error}") from None
