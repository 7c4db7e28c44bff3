"""Classifies Databricks' errors by what a run should do next."""

from gpuflow.infra.targets.billing.errors import ErrorTable

ERRORS = ErrorTable(
    denied="PermissionDenied|PERMISSION_DENIED|Unauthenticated|Invalid access token"
    "|cannot configure default credentials|UNAUTHORIZED_ERROR",
    no_capacity=r"\w*INSUFFICIENT_(INSTANCE_)?CAPACITY\w*|\w*STOCKOUT\w*|SkuNotAvailable"
    "|InsufficientInstanceCapacity|INTERNAL_CAPACITY_FAILURE|INSTANCE_POOL_MAX_CAPACITY_REACHED"
    "|(Zonal)?AllocationFailed|ZONE_RESOURCE_POOL_EXHAUSTED",
    over_quota=r"\w*(?<!RATE_)QUOTA_EXCEEDED\w*|exceeding (approved [\w ]+ )?quota"
    "|AWS_MAX_SPOT_INSTANCE_COUNT_EXCEEDED_FAILURE"
    "|VcpuLimitExceeded|MAX_CONCURRENT_RUNS_EXCEEDED|WORKSPACE_RUN_LIMIT_EXCEEDED",
    transient="SPOT_INSTANCE_TERMINATION|CLOUD_PROVIDER_SHUTDOWN|COMMUNICATION_LOST|CLOUD_FAILURE"
    r"|TEMPORARILY_UNAVAILABLE|\w*REQUEST_LIMIT_EXCEEDED|ExecutorLostFailure"
    r"|\w*THROTTL(ED|ING)|RATE_LIMITED|GCP_API_RATE_QUOTA_EXCEEDED",
    remedy="Run `databricks auth login`, or set target.profile or DATABRICKS_HOST and "
    "DATABRICKS_TOKEN. You must be allowed to create clusters, and to write to target.volume.",
    ruled_out={
        "Only serverless compute is supported|does not have any associated worker environments": (
            "gpuflow needs classic clusters, which serverless-only and Free Edition workspaces "
            "lack. Use another workspace or, if this one is only minutes old, try again."
        )
    },
)
