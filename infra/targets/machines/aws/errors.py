"""Classifies EC2's errors by what a run should do next."""

from gpuflow.infra.targets.billing.errors import ErrorTable

ERRORS = ErrorTable(
    denied="UnauthorizedOperation|AuthFailure|AccessDenied(Exception)?|ExpiredToken|RequestExpired"
    "|InvalidClientTokenId|SignatureDoesNotMatch|OptInRequired|NoCredentialsError|ProfileNotFound"
    "|No valid credential sources|TokenRetrievalError|UnauthorizedSSOTokenError|SSOTokenLoadError"
    "|LoginRefreshRequired|refreshed credentials are still expired",
    no_capacity=r"Insufficient\w*Capacity|UnfulfillableCapacity|Unsupported|SpotMaxPriceTooLow"
    "|ReservationCapacityExceeded|InsufficientFreeAddressesInSubnet",
    over_quota="(Vcpu|Instance|Vpc|Address|InternetGateway|Volume)LimitExceeded"
    "|MaxSpotInstanceCountExceeded",
    transient="RequestLimitExceeded|Throttling|InternalError|ServiceUnavailable|Unavailable",
    remedy="Sign in again or set AWS_PROFILE, and see that the identity may manage EC2.",
)
