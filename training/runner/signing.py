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

# A token from the metadata server has at least five minutes left.
_TOKEN_SECONDS = 120


def aws_headers(
    method: str, url: str, credentials: Mapping[str, str], service: str = "s3"
) -> dict[str, str]:
    """Sign a request by Signature Version 4. Its query must be sorted and encoded already."""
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
    request = urllib.request.Request(url, headers={"Metadata-Flavor": "Google"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=10) as response:
        return str(json.load(response)["access_token"])
