"""Grants nodes a part of an s3:// store, by a federation token with a session policy."""

from __future__ import annotations

import json
import math
import re
import time
from typing import Any
from urllib.parse import quote

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.training.formats.grant import Grant, Scope

_CONFIG = Config(connect_timeout=10, read_timeout=60, retries={"mode": "standard"})
# What STS accepts.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 900, 129_600
_WRITING = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]


def regional_client(bucket: str) -> Any:
    """Return a client that signs for the bucket's own region, with Signature Version 4."""
    session = boto3.Session()
    try:
        about = session.client("s3", config=_CONFIG).head_bucket(Bucket=bucket)
    except (BotoCoreError, ClientError) as error:
        raise _explained(
            error, "The bucket's region cannot be read. Allow s3:ListBucket."
        ) from None
    region = about.get("BucketRegion") or session.region_name or "us-east-1"
    # With no style named, a presigned URL has the global host, which redirects to the region's.
    signing = Config(signature_version="s3v4", s3={"addressing_style": "path"})
    return session.client("s3", region, config=_CONFIG.merge(signing))


def address_of(path: str) -> tuple[str, str]:
    """Return the base URL and the region of `path`, which is a bucket and a folder."""
    client = regional_client(path.partition("/")[0])
    return _url_of(client, path), client.meta.region_name


def _url_of(client: Any, path: str) -> str:
    return f"{client.meta.endpoint_url}/{quote(path)}/"


def federated_grant(path: str, scope: Scope, until: float) -> Grant:
    """Return temporary credentials for a scope in `path`, which is a bucket and a folder."""
    client = regional_client(path.partition("/")[0])
    region = client.meta.region_name

    def objects(starts: list[str]) -> list[str]:
        literal = (re.sub(r"[*?$]", r"${\g<0>}", f"{path}/{start}") for start in starts)
        return [f"arn:{client.meta.partition}:s3:::{each}*" for each in literal]

    by_s3 = {"StringLike": {"kms:ViaService": "s3.*"}}
    statements: list[dict[str, Any]] = [
        {"Action": "s3:GetObject", "Resource": objects(scope.readable)},
        {"Action": _WRITING, "Resource": objects(scope.writable)},
        # For a bucket that encrypts with a key of the user's.
        {"Action": ["kms:Decrypt", "kms:GenerateDataKey"], "Resource": "*", "Condition": by_s3},
    ]
    credentials, expires_at = federation_token(region, statements, until)
    return Grant("s3", expires_at, {"": _url_of(client, path)}, credentials)


def federation_token(
    region: str, statements: list[dict[str, Any]], until: float
) -> tuple[dict[str, str], float]:
    """Return credentials that allow only these statements, and the time when they expire."""
    allowed = [{"Effect": "Allow", **each} for each in statements]
    policy = json.dumps({"Version": "2012-10-17", "Statement": allowed}, separators=(",", ":"))
    seconds = min(max(math.ceil(until - time.time()), _SHORTEST_SECONDS), _LONGEST_SECONDS)
    try:
        given = (
            boto3.Session()
            .client("sts", region, config=_CONFIG)
            .get_federation_token(Name="gpuflow", Policy=policy, DurationSeconds=seconds)
        )["Credentials"]
    except (BotoCoreError, ClientError) as error:
        remedy = (
            "AWS gives a federation token only to an IAM user, not to a role or an SSO session. "
            "Use the keys of one that is allowed sts:GetFederationToken."
        )
        raise _explained(error, remedy) from None
    names = {"key": "AccessKeyId", "secret": "SecretAccessKey", "token": "SessionToken"}
    credentials = {ours: given[theirs] for ours, theirs in names.items()}
    return credentials | {"region": region}, given["Expiration"].timestamp()


def _explained(error: Exception, remedy: str) -> GpuflowError:
    if isinstance(error, ClientError):
        is_throttled = error.response["Error"].get("Code") == "Throttling"
        if error.response["ResponseMetadata"]["HTTPStatusCode"] < 500 and not is_throttled:
            return GpuflowError(f"{error}\n{remedy}")
    return TryAgain(f"AWS has failed: {error}")
