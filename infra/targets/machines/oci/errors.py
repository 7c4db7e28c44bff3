"""Classifies OCI's errors by what a run should do next."""

from gpuflow.infra.targets.billing.errors import ErrorTable

ERRORS = ErrorTable(
    denied="NotAuthenticated|NotAuthorized(OrNotFound)?|ConfigFileNotFound|ProfileNotFound"
    "|InvalidConfig|InvalidKeyFilePath|InvalidPrivateKey|MissingPrivateKeyPassphrase"
    "|did not find a proper configuration",
    no_capacity="[Oo]ut of (host )?capacity|OutOfCapacity|[Ii]nsufficient capacity",
    over_quota="LimitExceeded|QuotaExceeded",
    transient="TooManyRequests|IncorrectState|Internal(Server)?Error|ServiceUnavailable",
    remedy="If a session has expired, run `oci session authenticate`. "
    "Check target.profile in ~/.oci/config and target.compartment, and that your group may "
    "manage instance-family, compute-management-family, compute-clusters and "
    "virtual-network-family there.",
)
