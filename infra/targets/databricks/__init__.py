"""Jobs in an existing Databricks workspace."""

from gpuflow.core.job.managed import DatabricksTarget
from gpuflow.infra.targets.cloud.errors import ErrorTable
from gpuflow.infra.targets.databricks import catalog, request
from gpuflow.infra.targets.managed.contract import Platform

ERRORS = ErrorTable(
    denied="PermissionDenied|PERMISSION_DENIED|Unauthenticated|Invalid access token"
    "|cannot configure default credentials|UNAUTHORIZED_ERROR",
    no_capacity=r"\w*INSUFFICIENT_(INSTANCE_)?CAPACITY\w*|\w*STOCKOUT|SkuNotAvailable"
    "|(Zonal)?AllocationFailed|ZONE_RESOURCE_POOL_EXHAUSTED",
    over_quota=r"\w*QUOTA_EXCEEDED\w*|AWS_MAX_SPOT_INSTANCE_COUNT_EXCEEDED_FAILURE"
    "|VcpuLimitExceeded|MAX_CONCURRENT_RUNS_EXCEEDED|WORKSPACE_RUN_LIMIT_EXCEEDED",
    transient="SPOT_INSTANCE_TERMINATION|CLOUD_PROVIDER_SHUTDOWN|COMMUNICATION_LOST|CLOUD_FAILURE"
    "|TEMPORARILY_UNAVAILABLE|REQUEST_LIMIT_EXCEEDED|ExecutorLostFailure",
    remedy="Run `databricks auth login`, or set target.profile or DATABRICKS_HOST and "
    "DATABRICKS_TOKEN. You must be allowed to create clusters, and to write to target.volume.",
)


def _exchange(target: DatabricksTarget, _store: str, store_id: str) -> tuple[str, str]:
    folder = f"{target.volume.rstrip('/')}/gpuflow-{store_id}"
    return target.url_of(folder), folder


PLATFORM = Platform(
    errors=ERRORS,
    place=lambda target, _zone: {
        "kind": "databricks",
        "host": target.host or "",
        "profile": target.profile or "",
    },
    account_module="gpuflow.infra.targets.databricks.account",
    needs=("databricks.sdk", "pulumi", "pulumi_databricks"),
    deadline_terms="Databricks ends the run, and a job cluster with it. An all-purpose cluster of "
    "the run's terminates once it has been idle for target.autotermination.",
    price_terms="only target.price, for each worker and the driver, as DBUs cost by contract.",
    check=catalog.check,
    replicas=catalog.replicas,
    hourly_cost=catalog.hourly_cost,
    exchange=_exchange,
    program=request.program,
    request=request.submit_run,
)
