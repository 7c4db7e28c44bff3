"""Grants nodes a part of an S3 bucket: by a token's or a role's policy, or by presigned URLs."""

from __future__ import annotations

import json
import math
import re
import secrets
import time
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import boto3
from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from gpuflow.core.errors import GpuflowError, SignInLapsed, TryAgain, describe
from gpuflow.core.renewal import renewal_for
from gpuflow.core.store.endpoint import EndpointFileSystem, endpoint_of
from gpuflow.training.formats.grant import Grant, Scope
from gpuflow.training.formats.inputs import ReadAccess

_CONFIG = Config(connect_timeout=10, read_timeout=60, retries={"mode": "standard"})
# With no style named, a presigned URL has the global host, which redirects to the region's.
_SIGNING = _CONFIG.merge(Config(signature_version="s3v4", s3={"addressing_style": "path"}))
# What STS accepts.
_SHORTEST_SECONDS, _LONGEST_SECONDS, _POLICY_CHARACTERS = 900, 129_600, 2048
_WRITING = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]


def signing_client(location: str) -> Any:
    """Return a client that signs for the bucket's own region, with Signature Version 4."""
    if not location.startswith("s3://"):
        endpoint, profile = endpoint_of(location)
        session = boto3.Session(profile_name=profile)
        region = session.region_name or "us-east-1"
        return session.client("s3", region, endpoint_url=endpoint, config=_SIGNING)
    session, bucket = boto3.Session(), _path_of(location).partition("/")[0]
    try:
        about = session.client("s3", config=_CONFIG).head_bucket(Bucket=bucket)
    except (BotoCoreError, ClientError) as error:
        # S3 names the region also to those who may list only a part of the bucket.
        answer = error.response["ResponseMetadata"] if isinstance(error, ClientError) else {}
        about = {"BucketRegion": answer.get("HTTPHeaders", {}).get("x-amz-bucket-region")}
        if answer.get("HTTPStatusCode") != 403 or not about["BucketRegion"]:
            remedy = "The bucket's region cannot be read. Allow s3:ListBucket."
            raise _explained(error, remedy) from None
    region = about.get("BucketRegion") or session.region_name or "us-east-1"
    return session.client("s3", region, config=_SIGNING)


def address_of(location: str) -> tuple[str, str]:
    """Return the base URL and the region of a store."""
    about = signing_client(location).meta
    return f"{about.endpoint_url}/{quote(_path_of(location))}/", about.region_name


def presign(folder: str, paths: Iterable[str], seconds: int) -> tuple[ReadAccess, bytes]:
    """Sign a GET of each of a folder's files. Any sign-in can, also a role or an SSO session.

    Return what all URLs share, and their signatures. Those are of no use without the random part
    of the shared query, and so need not be kept secret.
    """
    url, region = address_of(folder)
    profile = None if folder.startswith("s3://") else endpoint_of(folder)[1]
    try:
        keys = boto3.Session(profile_name=profile).get_credentials().get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        raise _explained(error, "Sign in again.") from None
    # S3 ignores a parameter that begins with x-, and still counts it in the signature.
    request = AWSRequest("GET", f"{url}?x-gpuflow={secrets.token_hex(16)}")
    (signer := S3SigV4QueryAuth(keys, "s3", region, seconds)).add_auth(request)
    request.url, last, _ = request.url.rpartition("&X-Amz-Signature=")
    # A whole request for each file would take twenty times as long.
    method, top, rest = signer.canonical_request(request).split("\n", 2)
    texts = (signer.string_to_sign(request, f"{method}\n{top}{quote(p)}\n{rest}") for p in paths)
    signatures = bytes.fromhex("".join(signer.signature(text, request) for text in texts))
    return ReadAccess(url, request.url.removeprefix(url) + last, is_signed=True), signatures


def statements_for(location: str, scope: Scope, region: str) -> list[dict[str, Any]]:
    """Return the statements of an IAM policy that allows a scope in a store."""
    path, partition = _path_of(location), boto3.Session().get_partition_for_region(region)

    def objects(starts: list[str]) -> list[str]:
        literal = (re.sub(r"[*?$]", r"${\g<0>}", f"{path}/{start}") for start in starts)
        return [f"arn:{partition}:s3:::{each}*" for each in literal]

    by_s3 = {"StringLike": {"kms:ViaService": "s3.*"}}
    return [
        {"Action": "s3:GetObject", "Resource": objects(scope.readable)},
        {"Action": _WRITING, "Resource": objects(scope.writable)},
        # For a bucket that encrypts with a key of the user's.
        {"Action": ["kms:Decrypt", "kms:GenerateDataKey"], "Resource": "*", "Condition": by_s3},
    ]


def policy_of(statements: list[dict[str, Any]]) -> str:
    allowed = [{"Effect": "Allow", **each} for each in statements]
    return json.dumps({"Version": "2012-10-17", "Statement": allowed}, separators=(",", ":"))


def federated_grant(location: str, scope: Scope, until: float) -> Grant:
    url, region = address_of(location)
    statements = statements_for(location, scope, region)
    credentials, expires_at = federation_token(region, statements, until)
    return Grant("s3", expires_at, {"": url}, credentials)


def federation_token(
    region: str, statements: list[dict[str, Any]], until: float
) -> tuple[dict[str, str], float]:
    """Return credentials that allow only these statements, and the time when they expire."""
    if len(policy := policy_of(statements)) > _POLICY_CHARACTERS:
        raise GpuflowError(
            f"A token's policy may have {_POLICY_CHARACTERS} characters, and this one has "
            f"{len(policy)}. Choose a store with a shorter bucket and folder, or a shorter name."
        )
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


def _path_of(location: str) -> str:
    return str(EndpointFileSystem._strip_protocol(location.removeprefix("s3://")))


def _explained(error: Exception, if_denied: str) -> GpuflowError:
    if renewal := renewal_for(describe(error)):
        return SignInLapsed(f"{error}\n{renewal}")
    if isinstance(error, ClientError):
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if status < 500 and error.response["Error"].get("Code") != "Throttling":
            return GpuflowError(f"{error}\n{if_denied}" if status == 403 else str(error))
    return TryAgain(f"AWS has failed: {error}")
