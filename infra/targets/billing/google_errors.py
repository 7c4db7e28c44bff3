"""Classifies Compute Engine's errors by what a run should do next."""

from gpuflow.infra.targets.billing.errors import ErrorTable

ERRORS = ErrorTable(
    denied=r"IAM_PERMISSION_DENIED|Required '[\w.]+' permission|SERVICE_DISABLED|invalid_grant"
    r"|accessNotConfigured|DefaultCredentialsError|RefreshError|Unauthorized|Error 401"
    r"|could not find default credentials|SERVICE_ACCOUNT_ACCESS_DENIED"
    r"|does not have access to service account|has not been used in project|BILLING_DISABLED",
    no_capacity=r"ZONE_RESOURCE_POOL_EXHAUSTED(_WITH_DETAILS)?|does not have enough resources"
    r"|is currently unavailable in the|does not exist in zone|acceleratorTypes/\S+ was not found"
    r"|does not have available resources",
    over_quota=r"QUOTA_EXCEEDED|Quota '\w+' exceeded",
    transient=r"Rate Limit Exceeded|rateLimitExceeded|RESOURCE_OPERATION_RATE_EXCEEDED"
    r"|RESOURCE_NOT_READY|resourceNotReady|Error (429|50[023])|INTERNAL_ERROR"
    "|Quota exceeded for quota metric",
    remedy="Run `gcloud auth application-default login`, enable the Compute Engine API, and "
    "see that the account has the role Compute Admin in the project.",
    ruled_out={
        r"compute\.requireOsLogin": "gpuflow logs in with a key of the run's own, which OS Login "
        "forbids. Have an administrator exempt the project from that organisation policy."
    },
)
