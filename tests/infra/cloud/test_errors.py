"""What a run makes of each cloud's errors, and of NCCL's log."""

import pytest

from gpuflow.core.errors import GpuflowError, NoCapacity, TryAgain
from gpuflow.infra.setup.fabric import networks_in
from gpuflow.infra.targets.cloud.errors import Denied, diagnostics
from gpuflow.infra.targets.registry import cloud_of


@pytest.mark.parametrize(
    ("kind", "said", "outcome"),
    [
        ("gcp", "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS", NoCapacity),
        ("gcp", "The zone 'z' does not have enough resources available to fulfill", NoCapacity),
        ("gcp", "Error 403: Quota 'GPUS_ALL_REGIONS' exceeded.  Limit: 0.0 globally.", NoCapacity),
        ("gcp", "Error 400: Machine type with name 'a' does not exist in zone 'z'.", NoCapacity),
        ("gcp", "googleapi: Error 403: Rate Limit Exceeded", TryAgain),
        ("gcp", "Error 403: Required 'compute.networks.create' permission for 'p'", Denied),
        ("gcp", "Error 400: Invalid value for field 'resource.disks[0]'", GpuflowError),
        ("aws", "StatusCode: 500, api error InsufficientInstanceCapacity: We", NoCapacity),
        ("aws", "api error Unsupported: Your requested instance type", NoCapacity),
        ("aws", "api error UnsupportedOperation: no", GpuflowError),
        ("aws", "api error VcpuLimitExceeded: You have requested more", NoCapacity),
        ("aws", "api error RequestLimitExceeded: Request limit exceeded.", TryAgain),
        ("aws", "api error AuthFailure.ServiceLinkedRoleCreationNotPermitted: no", Denied),
        ("aws", "InsufficientInstanceCapacity\nUnauthorizedOperation", Denied),
        ("aws", "dial tcp: lookup ec2.us-east-1.amazonaws.com: no such host", TryAgain),
        ("oci", "500-InternalError, Out of host capacity.", NoCapacity),
        ("oci", "500-InternalError, Something else", TryAgain),
        ("oci", "400-LimitExceeded, The following service limits were exceeded", NoCapacity),
        ("oci", "429-TooManyRequests, Too many requests for the user", TryAgain),
        ("oci", "404-NotAuthorizedOrNotFound, Authorization failed", Denied),
    ],
)
def test_an_error_says_what_to_do_next(kind, said, outcome):
    error = cloud_of(kind).errors.classify("there", said, GpuflowError)
    assert (type(error), said in str(error)) == (outcome, True)


def test_only_pulumis_errors_are_judged_and_each_is_shown_once():
    instance = "  aws:ec2:Instance (main-{}):\n    error: 1 error occurred:\n    \t* no room\n\n"
    output = (
        "Updating (Throttling):\nDiagnostics:\n"
        + "".join(map(instance.format, (0, 1)))
        + "  pulumi:pulumi:Stack (s):\n    error: update failed\n\nResources:\n    + 3 created\n"
    )
    assert diagnostics(output) == "* no room"
    assert (
        diagnostics("code: 255\n stderr: error: no plugin\nfor aws")
        == "stderr: error: no plugin\nfor aws"
    )


@pytest.mark.parametrize(
    ("log", "networks"),
    [
        ("NCCL INFO Using network IB\nNCCL INFO Using network IBext_v8\n", {"RDMA"}),
        ("NCCL INFO Using network IB\nNCCL INFO Using network Socket\n", {"RDMA", "TCP"}),
        ("NET/OFI Selected Provider is efa (1 nics)\nUsing network AWS Libfabric\n", {"EFA"}),
        ("NET/OFI Selected provider is tcp;ofi_rxm\nUsing network Libfabric\n", {"TCP"}),
        ("", set()),
    ],
)
def test_nccls_log_names_its_network(log, networks):
    assert networks_in(log) == networks
