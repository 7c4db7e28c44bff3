"""Our use of the vendors' SDKs, judged by code that we did not write."""

import asyncio
import os
import re
import sys
import time

import pytest

from gpuflow.core import BadInput, GpuflowError
from gpuflow.core.store import open_store
from gpuflow.data.source import Source
from gpuflow.infra.pulumi.install import pulumi_root
from gpuflow.infra.targets.access import usual_scope
from gpuflow.infra.targets.billing import aws_catalog as catalog
from gpuflow.infra.targets.billing.sweep import sweep
from gpuflow.infra.targets.billing.vendor import own_tags
from gpuflow.infra.targets.registry import session_for
from support.cloud.oci import COMPARTMENT
from support.cloud.variants import AWS, job_on

pytestmark = pytest.mark.slow


def test_a_sweep_empties_moto(s3_endpoint, monkeypatch):
    import boto3

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    monkeypatch.setattr("gpuflow.infra.targets.billing.sweep.POLL_SECONDS", 0.1)
    ec2, session = boto3.client("ec2"), session_for({"kind": "aws", "region": "us-east-1"})

    def make(operation, kind, **arguments):
        tags = [{"Key": "gpuflow-store", "Value": "s"}, {"Key": "gpuflow-run", "Value": "r"}]
        return getattr(ec2, operation)(
            TagSpecifications=[{"ResourceType": kind, "Tags": tags}], **arguments
        )

    vpc = make("create_vpc", "vpc", CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
    where = {"VpcId": vpc, "CidrBlock": "10.0.0.0/24", "AvailabilityZone": "us-east-1a"}
    subnet = make("create_subnet", "subnet", **where)["Subnet"]["SubnetId"]
    gateway = make("create_internet_gateway", "internet-gateway")["InternetGateway"]
    ec2.attach_internet_gateway(InternetGatewayId=gateway["InternetGatewayId"], VpcId=vpc)
    make("create_route_table", "route-table", VpcId=vpc)
    make("create_security_group", "security-group", GroupName="g", Description="d", VpcId=vpc)
    make("create_volume", "volume", Size=1, AvailabilityZone="us-east-1a")
    make("create_network_interface", "network-interface", SubnetId=subnet)
    make("allocate_address", "elastic-ip")
    image = ec2.describe_images()["Images"][0]["ImageId"]
    make(
        "create_launch_template",
        "launch-template",
        LaunchTemplateName="t",
        LaunchTemplateData={"ImageId": image},
    )
    make("run_instances", "instance", ImageId=image, MinCount=2, MaxCount=2, SubnetId=subnet)
    # moto has neither of these.
    from gpuflow.infra.targets.machines.aws.account import _KINDS

    for kind in ("reservation", "placement group"):
        monkeypatch.delitem(_KINDS, kind)

    target = job_on(AWS | {"image": image, "network": {"subnet": subnet}}).target
    known = session.call_now(lambda account: account.look_up(target, "us-east-1a"))
    assert (known["vpc"], known["root of main"][:5]) == (vpc, "/dev/")
    assert {each.kind for each in asyncio.run(session.find("s", "r"))} == set(_KINDS)
    asyncio.run(sweep(session, "s", "r"))
    assert vpc not in [each["VpcId"] for each in ec2.describe_vpcs()["Vpcs"]]


def test_moto_takes_the_role_the_staging_bucket_and_a_new_ssh_rule(s3_endpoint, monkeypatch):
    import boto3

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    session = session_for({"kind": "aws", "region": "eu-west-3"})
    account, tags = session.call_now(lambda each: each), own_tags("s", "with-role", 0)
    monkeypatch.setitem(account._identity, "Arn", "arn:aws:sts::1:assumed-role/sso/me")
    url, later = account.make_bucket("eu-west-3a"), time.time() + 3600
    assert account.make_bucket("eu-west-3b") == url == "s3://gpuflow-123456789012-eu-west-3"
    role = account.make_identity(job_on(AWS).target, tags, later)
    grant = account.bind(role, f"{url}/ours", usual_scope("a"), later)
    assert grant.credentials == {"source": "role", "region": "eu-west-3"}

    ec2, listed = (
        boto3.client("ec2", "eu-west-3"),
        [{"Key": k, "Value": v} for k, v in tags.items()],
    )
    tagged = [{"ResourceType": "security-group", "Tags": listed}]
    group = ec2.create_security_group(GroupName="a", Description="a", TagSpecifications=tagged)
    sources = "203.0.113.7/32", "203.0.113.8/32", "203.0.113.8/32"
    assert [account.admit("s", "with-role", each) for each in sources] == [True, True, False]
    (shown,) = ec2.describe_security_groups(GroupIds=[group["GroupId"]])["SecurityGroups"]
    assert [rule["IpRanges"] for rule in shown["IpPermissions"]] == [[{"CidrIp": sources[-1]}]]

    for kind in ("reservation", "placement group"):
        monkeypatch.delitem(sys.modules[type(account).__module__]._KINDS, kind)
    monkeypatch.setattr("gpuflow.infra.targets.billing.sweep.POLL_SECONDS", 0.1)
    asyncio.run(sweep(session, "s", "with-role"))
    iam = boto3.client("iam")
    assert iam.list_roles()["Roles"] == iam.list_instance_profiles()["InstanceProfiles"] == []


def test_the_sign_in_that_the_oci_timer_passes_is_the_one_that_the_sdk_passes(cloud, monkeypatch):
    monkeypatch.setenv("OCI_METADATA_BASE_URL", f"{os.environ['STANDIN_CLOUD']}/metadata/self")
    planted = cloud.plant("oci", {"a": "b"})
    place = {"region": "us-ashburn-1", "compartment": COMPARTMENT, "auth": "instance_principal"}
    found = session_for({"kind": "oci", **place}).call_now(
        lambda account: account.find("a", "b", True)
    )
    assert [each.id for each in found] == [planted.id]


def test_a_missing_or_old_pulumi_is_installed_once(tmp_path, home, monkeypatch):
    def program(version):
        return f"#!/bin/sh\necho v{version}\n"

    def download(url, path):
        downloads.append(url)
        if len(downloads) == 1:
            raise OSError("no network")
        script = f"mkdir -p $3/bin; printf '{program('%s')}' $5 >$3/bin/pulumi; chmod +x $3/bin/*"
        with open(path, "w") as file:  # noqa: PTH123
            file.write(f"#!/bin/sh\n{script}")

    downloads = []
    monkeypatch.setattr("pulumi.automation._cmd._download_to_file", download)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    with pytest.raises(BadInput, match=r"\(no network\). Put Pulumi 3.125.0 or newer on the PATH"):
        pulumi_root()
    (tmp_path / "pulumi").write_text(program("3.100.0"))
    (tmp_path / "pulumi").chmod(0o755)
    assert pulumi_root() == pulumi_root() == str(home / "cache" / "pulumi")
    assert len(downloads) == 2
    (tmp_path / "pulumi").write_text(program("3.125.0"))
    assert pulumi_root() is None


def test_nodes_get_a_token_that_reads_only_the_shards_of_a_gs_store(cloud):
    from gpuflow.core.store.gcs import token_url

    url = token_url("gs://b/our store/shards/a")
    ((token, ([(role, condition)], _)),) = cloud.apis["iam"].narrowed.items()
    assert url == (
        "https://storage.googleapis.com/storage/v1/b/b/o/our%20store%2Fshards%2Fa"
        f"?alt=media&access_token={token.replace('/', '%2F')}"
    )
    assert role == "inRole:roles/storage.objectViewer"
    assert 'buckets/b/objects/our store/shards/"' in condition


def test_an_oci_bucket_holds_data_and_gives_nodes_urls_that_read_only_the_shards(cloud):
    import requests

    store = open_store("oci://bucket@space/ours")
    for key in ("shards/a", "shards/b", "shards/deeper/c", "runs/secret"):
        store.write(key, key.encode())
    urls = [store.signed_url(f"shards/{name}") for name in "ab"]
    assert [requests.get(url).content for url in urls] == [b"shards/a", b"shards/b"]
    assert requests.get(urls[0].replace("shards/a", "runs/secret")).status_code == 404
    assert [each["accessType"] for each in cloud.apis["oci buckets"].grants] == ["AnyObjectRead"]

    source = Source(store.url("shards"))
    assert sorted(file.path for file in source.files()) == ["a", "b", "deeper/c"]
    with source.open("deeper/c") as file:
        assert file.read() == source.read("deeper/c") == b"shards/deeper/c"
    with pytest.raises(GpuflowError, match="refused access"):
        open_store("oci://theirs@space/x").read("runs/a/record.json")


def test_the_catalog_agrees_with_motos_copy_of_ec2s_instance_types():
    from moto.ec2.models.instance_types import INSTANCE_TYPES

    for name, ours in catalog._TYPES.items():
        (gpu,), network = (about := INSTANCE_TYPES[name])["GpuInfo"]["Gpus"], about["NetworkInfo"]
        cards = network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0)
        model = gpu["Name"].lower().replace(" server", "").replace(" ", "-")
        assert (ours.gpu, ours.gpus, ours.efa_cards) == (model, gpu["Count"], cards)
    for name, about in INSTANCE_TYPES.items():
        # Databricks offers none of the others.
        if re.match(r"[cgimrz][4-9]|i3|p[3-6]|z1", name):
            assert catalog.has_instance_store(name) == about["InstanceStorageSupported"], name


def test_an_s3_url_is_signed_with_version_4_for_the_buckets_own_region(bucket):
    import boto3
    import requests

    where = {"LocationConstraint": "eu-central-1"}
    name = f"{bucket.removeprefix('s3://')}-far"
    boto3.client("s3", "eu-central-1").create_bucket(Bucket=name, CreateBucketConfiguration=where)
    (store := open_store(f"s3://{name}/our store")).write("shards/a", b"content")
    url = store.signed_url("shards/a")
    assert re.search(r"AWS4-HMAC-SHA256&X-Amz-Credential=[^&]*%2Feu-central-1%2F", url)
    assert requests.get(url).content == b"content"
