"""Makes the staging bucket of a GCP project and region."""

from __future__ import annotations

from gpuflow.core.errors import GpuflowError
from gpuflow.core.store.gcs import GoogleRefusal, buckets_url, google_call
from gpuflow.infra.targets.billing.gcp_catalog import bucket_name, region_of

# Cloud Storage encrypts every bucket.
_SETTINGS = {
    "iamConfiguration": {
        "uniformBucketLevelAccess": {"enabled": True},
        "publicAccessPrevention": "enforced",
    },
    # By default, each replaced checkpoint would bill for another week.
    "softDeletePolicy": {"retentionDurationSeconds": "0"},
    # A machine that is lost may leave the parts of an upload, which bill.
    "lifecycle": {
        "rule": [{"action": {"type": "AbortIncompleteMultipartUpload"}, "condition": {"age": 1}}]
    },
}


def make_bucket(project: str, zone: str) -> str:
    """Return the bucket's URL."""
    name, url = bucket_name(project, zone), f"{buckets_url()}?project={project}"

    def is_in_project() -> bool:
        # Not by its name alone, which anybody may have taken.
        listed = google_call("GET", f"{url}&prefix={name}").get("items", ())
        return any(each["name"] == name for each in listed)

    try:
        if not is_in_project():
            google_call("POST", url, {"name": name, "location": region_of(zone), **_SETTINGS})
    except GoogleRefusal as refusal:
        if refusal.status != 409:
            raise
        if not is_in_project():
            raise GpuflowError(f"gs://{name} belongs to another project") from None
    return f"gs://{name}"
