"""Signs a node's requests to S3 and to GCS."""

from __future__ import annotations

import hashlib
import hmac
import json
import os
import time
import urllib.request
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from ..formats.grant import BY_ROLE

# What a metadata server hands out has at least five minutes left.
_TOKEN_SECONDS = 120


def aws_headers(
    method: str, url: str, credentials: Mapping[str, str], service: str = "s3"
) -> dict[str, str]:
    """Sign a request by Signature Version 4. Its query must be sorted and encoded already."""
    if BY_ROLE.items() <= credentials.items():
        credentials = {**credentials, **_roles_keys(int(time.time() // _TOKEN_SECONDS))}
    parts, moment = urlsplit(url), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    # Only S3 takes an unsigned body. Our requests to other services have none.
    payload = "UNSIGNED-PAYLOAD" if service == "s3" else hashlib.sha256().hexdigest()
    headers = {
        "host": parts.netloc,
        "x-amz-content-sha256": payload,
        "x-amz-date": moment,
    }
    if "token" in credentials:
        headers["x-amz-security-token"] = credentials["token"]
    names, lines = ";".join(headers), "".join(f"{k}:{v}\n" for k, v in headers.items())
    request = "\n".join([method, parts.path, parts.query, lines, names, payload])
    scope = [moment[:8], credentials["region"], service, "aws4_request"]
    digest = hashlib.sha256(request.encode()).hexdigest()
    key = f"AWS4{credentials['secret']}".encode()
    for text in (*scope, "\n".join(["AWS4-HMAC-SHA256", moment, "/".join(scope), digest])):
        key = hmac.digest(key, text.encode(), "sha256")
    who = "/".join([credentials["key"], *scope])
    signature = f"AWS4-HMAC-SHA256 Credential={who}, SignedHeaders={names}, Signature={key.hex()}"
    return headers | {"authorization": signature}


def google_headers(credentials: Mapping[str, str]) -> dict[str, str]:
    token = credentials.get("token") or _machines_token(int(time.time() // _TOKEN_SECONDS))
    return {"authorization": f"Bearer {token}"}


@lru_cache(maxsize=1)
def _machines_token(_period: int) -> str:
    host = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
    url = f"http://{host}/computeMetadata/v1/instance/service-accounts/default/token"
    return str(json.loads(_metadata("GET", url, {"Metadata-Flavor": "Google"}))["access_token"])


@lru_cache(maxsize=1)
def _roles_keys(_period: int) -> dict[str, str]:
    server = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://169.254.169.254")
    top = f"{server.rstrip('/')}/latest"
    token = _metadata("PUT", f"{top}/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
    roles, signed = (
        f"{top}/meta-data/iam/security-credentials/",
        {"X-aws-ec2-metadata-token": token},
    )
    given = json.loads(_metadata("GET", roles + _metadata("GET", roles, signed).strip(), signed))
    return {
        "key": given["AccessKeyId"],
        "secret": given["SecretAccessKey"],
        "token": given["Token"],
    }


def _metadata(method: str, url: str, headers: dict[str, str]) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, None, headers, method=method), None, 10) as answer:
        return str(answer.read().decode())
