"""Opens a bucket of any service that speaks S3's API, by a URL that names its endpoint."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from s3fs import S3FileSystem

from gpuflow.core.errors import BadInput

# Most such services refuse the checksums that AWS's SDK adds by default.
_CHECKSUMS = "request_checksum_calculation", "response_checksum_validation"


class EndpointFileSystem(S3FileSystem):  # type: ignore[misc]
    """Its URLs are as in s3+https://HOST/BUCKET/FOLDER."""

    protocol = "s3+https", "s3+http"

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return re.sub(r"^s3\+https?://[^/]*/?", "", path).rstrip("/")

    @staticmethod
    def _get_kwargs_from_urls(url: str) -> dict[str, Any]:
        endpoint, profile = endpoint_of(url)
        return {
            "endpoint_url": endpoint,
            "profile": profile,
            # R2 takes only parts of one size.
            "fixed_upload_size": True,
            "config_kwargs": dict.fromkeys(_CHECKSUMS, "when_required"),
        }


def endpoint_of(url: str) -> tuple[str, str | None]:
    """Return a URL's endpoint, and the AWS profile that has this `endpoint_url`, if one has."""
    parts = urlsplit(url.removeprefix("s3+"))
    if "@" in parts.netloc or not (parts.netloc and parts.path.strip("/")):
        raise BadInput("write it as s3+https://HOST/BUCKET/FOLDER, with no keys in it")
    endpoint = f"{parts.scheme}://{parts.netloc}"
    profiles = botocore.session.Session().full_config["profiles"].items()
    own = (name for name, each in profiles if each.get("endpoint_url", "").rstrip("/") == endpoint)
    return endpoint, next(own, None)
