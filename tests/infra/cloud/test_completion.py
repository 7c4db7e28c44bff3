"""What a one-line target leaves to the user's usual configuration, and to the cloud."""

import json

import pytest
from typer.testing import CliRunner

from gpuflow.cli.main import app
from gpuflow.core import BadInput
from gpuflow.infra.targets.completion import with_machines, with_zones
from support.cloud.variants import job_on
from support.command import offline


def completed(kind, **fields):
    return with_machines(job_on({"kind": kind, "gpu": "a10" if kind == "oci" else "l4"} | fields))


def test_the_region_is_the_aws_profiles_unless_the_job_or_a_variable_has_one(tmp_path, monkeypatch):
    config = "[default]\nregion = eu-west-1\n[profile work]\nregion=eu-north-1\ns3 =\n  a = b\n"
    (tmp_path / "config").write_text(config, "utf-8-sig")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert completed("aws").target.region == "us-east-1"
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert completed("aws").target.region == "eu-west-1"
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert completed("aws").target.region == "eu-north-1"
    assert completed("aws", region="us-west-2").target.region == "us-west-2"
    assert completed("aws", zones="us-west-2a").target.region is None


def test_the_project_and_region_are_those_of_gclouds_active_configuration(tmp_path, monkeypatch):
    with pytest.raises(BadInput, match="gcloud config set project"):
        completed("gcp")
    (tmp_path / "configurations").mkdir()
    (tmp_path / "active_config").write_text("work\n")
    settings = "[core]\nproject = ours\n[compute]\nzone = europe-west4-a\n"
    (tmp_path / "configurations/config_work").write_text(settings)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    target = completed("gcp").target
    assert (target.project, target.region) == ("ours", "europe-west4")


def test_an_oci_session_is_recognised_and_the_compartment_is_the_commands(tmp_path, monkeypatch):
    with pytest.raises(BadInput, match="oci session authenticate"):
        completed("oci")
    usual = "[DEFAULT]\nuser=u\nregion=uk-london-1\ntenancy=ocid1.tenancy.oc1..t\n"
    (tmp_path / "config").write_text(f"{usual}[sso]\nsecurity_token_file=token\n")
    (tmp_path / "rc").write_text("[sso]\ncompartment-id = ocid1.compartment.oc1..c\n")
    monkeypatch.setenv("OCI_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("OCI_CLI_RC_FILE", str(tmp_path / "rc"))
    found = (completed("oci", **fields).target for fields in ({}, {"profile": "sso"}))
    assert [(each.auth, each.region, each.compartment) for each in found] == [
        ("api_key", "uk-london-1", "ocid1.tenancy.oc1..t"),
        ("security_token", "uk-london-1", "ocid1.compartment.oc1..c"),
    ]


def test_with_no_sign_in_the_plan_is_still_a_bill(tmp_path):
    job = {
        "name": "a",
        "data": {"source": "sklearn:digits"},
        "target": {"kind": "aws", "gpu": "l4"},
    }
    (tmp_path / "job.json").write_text(json.dumps(job))
    lines = offline("plan", tmp_path / "job.json").stdout.splitlines()
    assert lines[0].startswith("Staging bucket: s3://gpuflow-ACCOUNT-us-east-1. It is private")
    row = next(line for line in lines if "g6.xlarge" in line).split()
    assert row == ["main", "g6.xlarge", "ubuntu-24.04-nvidia", "1", "1", "160", "$0.83"]
    assert lines[-1].startswith("The most that the run can cost: $")
    assert sum(line.startswith("Deadline: After 24h") for line in lines) == 1


@pytest.mark.slow
def test_the_zones_are_those_of_the_region_that_offer_the_machine(cloud, tmp_path, in_process):
    assert with_zones(completed("aws")).target.zones == ["us-east-1b", "us-east-1d"]
    assert with_zones(completed("gcp", gpu="t4")).target.zones == ["us-central1-a", "us-central1-c"]
    with pytest.raises(BadInput, match=r"(?s)eu-west-1 does not offer g6.xlarge.*target.region"):
        with_zones(completed("aws", region="eu-west-1"))

    job = {
        "name": "a",
        "data": {"source": "absent"},
        "target": {"kind": "aws", "machine": "g6.xlarge"},
    }
    (path := tmp_path / "job.json").write_text(json.dumps(job))
    assert "in us-east-1b, else us-east-1d" in CliRunner().invoke(app, ["plan", str(path)]).stdout
    cloud.has_expired = True
    checks = json.loads(CliRunner().invoke(app, ["check", str(path), "--json"]).stdout)["checks"]
    assert {each["name"]: each["status"] for each in checks if each["status"] != "ok"} == {
        **dict.fromkeys(("job", "target credentials"), "failed"),
        **{f"target {name}": "skipped" for name in ("zones", "listing", "permissions", "quota")},
        "target staging": "skipped",
    }
