"""Makes the staging bucket of an AWS account and region."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from botocore.exceptions import ClientError

from gpuflow.core.errors import GpuflowError

# A machine that is lost may leave the parts of an upload, which bill and which no listing shows.
_LIFECYCLE = {
    "ID": "gpuflow",
    "Status": "Enabled",
    "Filter": {"Prefix": ""},
    "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1},
}


def make_bucket(s3: Any, account: str) -> str:
    """Return the bucket's URL. S3 blocks public access to every new bucket, and encrypts it."""
    region = s3.meta.region_name
    name = f"gpuflow-{account}-{region}"
    try:
        # Anybody may have taken the name, and opened that bucket to us.
        s3.head_bucket(Bucket=name, ExpectedBucketOwner=account)
    except ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if status == 403:
            raise GpuflowError(f"You may not use s3://{name}, or it is another account's") from None
        if status != 404:
            raise
        # S3 refuses to be told its first region.
        where = {"CreateBucketConfiguration": {"LocationConstraint": region}}
        with suppress(s3.exceptions.BucketAlreadyOwnedByYou):
            s3.create_bucket(Bucket=name, **{} if region == "us-east-1" else where)
        s3.put_bucket_lifecycle_configuration(
            Bucket=name, ExpectedBucketOwner=account, LifecycleConfiguration={"Rules": [_LIFECYCLE]}
        )
    return f"s3://{name}"
