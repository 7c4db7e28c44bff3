"""What a run makes of each cloud's errors, and of NCCL's log."""

import re

import pytest

from gpuflow.core.errors import GpuflowError, NoCapacity, TryAgain
from gpuflow.infra.setup.fabric import networks_in
from gpuflow.infra.targets.billing.errors import Denied, diagnostics
from gpuflow.infra.targets.registry import backend_of, session_for
from support.cloud.vendor_errors import RECORDED


def classified(kind, said):
    return backend_of(kind).vendor.errors.classify("there", said, GpuflowError)


@pytest.mark.parametrize(("kind", "outcome", "said"), RECORDED)
def test_a_recorded_error_says_what_to_do_next(kind, outcome, said):
    error = classified(kind, said)
    assert (type(error), said in str(error)) == (outcome, True)


@pytest.mark.slow
def test_every_code_for_capacity_quota_or_throttling_in_databricks_sdk_is_understood():
    from databricks.sdk.service.compute import TerminationReasonCode

    for code in (each.value for each in TerminationReasonCode):
        if re.search("THROTTL|RATE_|REQUEST_LIMIT", code):
            assert type(classified("databricks", code)) is TryAgain, code
        elif re.search("CAPACITY|QUOTA|STOCKOUT", code):
            assert type(classified("databricks", code)) is NoCapacity, code


@pytest.mark.slow
@pytest.mark.parametrize(
    "place",
    [
        {"kind": "gcp", "project": "p"},
        {"kind": "aws", "region": "us-east-1"},
        {"kind": "oci", "region": "r", "compartment": "c", "profile": "DEFAULT", "auth": "api_key"},
        {"kind": "databricks", "host": "", "profile": ""},
    ],
    ids=lambda place: place["kind"],
)
def test_each_sdks_own_error_for_no_credentials_is_a_denial(place, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(Denied, match="refused access"):
        session_for(place).call_now(lambda account: account.find("a", "b"))


@pytest.mark.parametrize(
    ("kind", "said", "outcome"),
    [
        ("aws", "api error Unsupported: no", NoCapacity),
        ("aws", "api error UnsupportedOperation: no", GpuflowError),
        ("aws", "InsufficientInstanceCapacity\nUnauthorizedOperation", Denied),
        ("aws", "dial tcp: lookup ec2.us-east-1.amazonaws.com: no such host", TryAgain),
        ("oci", "500-InternalError, Something else", TryAgain),
        ("gcp", "Error 400: Invalid value for field 'resource.disks[0]'", GpuflowError),
    ],
)
def test_only_whole_codes_match_and_a_denial_comes_first(kind, said, outcome):
    assert type(classified(kind, said)) is outcome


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


@pytest.mark.parametrize(
    ("kind", "said", "remedy"),
    [
        ("databricks", "Only serverless compute is supported in the workspace.", "classic"),
        ("databricks", "Workspace 1 does not have any associated worker environments", "classic"),
        ("gcp", "Constraint constraints/compute.requireOsLogin violated", "exempt the project"),
    ],
)
def test_what_an_account_rules_out_is_final_and_has_its_remedy(kind, said, remedy):
    error = backend_of(kind).vendor.errors.classify("there", said, TryAgain)
    assert (type(error), said in str(error), remedy in str(error)) == (GpuflowError, True, True)
