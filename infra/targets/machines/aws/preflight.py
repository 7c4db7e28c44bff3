"""Checks what an AWS identity may create, by dry runs, and its quotas of vCPUs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from botocore.exceptions import ClientError

from gpuflow.core.job.clouds import AwsTarget
from gpuflow.infra.targets.billing.vendor import Quota, own_tags
from gpuflow.infra.targets.machines.cloud.contract import OWN_RANGE

# By the first letter of a machine's family: the name, and the codes on demand and for spot.
_QUOTAS = {
    "g": ("G and VT", "L-DB2E81BA", "L-3819A6DF"),
    "p": ("P", "L-417A185B", "L-7212CCBC"),
    **dict.fromkeys("cmrt", ("Standard", "L-1216C47A", "L-34B43A08")),
}


def dry_runs(ec2: Any, target: AwsTarget, known: Mapping[str, str]) -> dict[str, bool]:
    """Try EC2's calls as dry runs, with the real tags, machine and subnet, which policies check."""
    pairs = {"Name": "gpuflow", **target.tags, **own_tags("check", "check", 0)}
    tags, group = [{"Key": k, "Value": v} for k, v in pairs.items()], target.node_groups()[0]

    def tagged(*kinds: str) -> dict[str, Any]:
        return {"TagSpecifications": [{"ResourceType": kind, "Tags": tags} for kind in kinds]}

    disk = {"VolumeType": "gp3", "VolumeSize": max(group.disk_gb, 100), "Encrypted": True}
    launch = {
        "ImageId": known[f"image of {group.name}"],
        "InstanceType": group.machine,
        "MetadataOptions": {"HttpTokens": "required"},
        "BlockDeviceMappings": [{"DeviceName": known[f"root of {group.name}"], "Ebs": disk}],
    }
    where = {"SubnetId": known["subnet"]} if target.network.subnet else {}
    instance = tagged("instance", "volume", "network-interface") | {"MinCount": 1, "MaxCount": 1}
    template = {"LaunchTemplateName": "gpuflow-check", "LaunchTemplateData": launch}
    calls = {
        "run_instances": launch | where | instance,
        "create_launch_template": template | tagged("launch-template"),
    }
    if not where:
        calls["create_vpc"] = {"CidrBlock": OWN_RANGE, **tagged("vpc")}
        calls["create_internet_gateway"] = tagged("internet-gateway")
    return {
        f"ec2:{name.title().replace('_', '')}": not _is_denied(getattr(ec2, name), arguments)
        for name, arguments in calls.items()
    }


def _is_denied(call: Any, arguments: dict[str, Any]) -> bool:
    try:
        call(DryRun=True, **arguments)
    except ClientError as error:
        return bool(error.response["Error"]["Code"] == "UnauthorizedOperation")
    return False


def vcpu_quotas(client: Any, target: AwsTarget, known: Mapping[str, str]) -> list[Quota]:
    needed, region = Counter[tuple[str, str]](), client.meta.region_name
    for group in target.node_groups():
        # A reservation that exists has been counted already.
        if (family := _QUOTAS.get(group.machine[0])) and not isinstance(group.reservation, str):
            name = f"vCPUs of {'spot' if group.spot else 'on-demand'} {family[0]} instances"
            code = family[2] if group.spot else family[1]
            needed[name, code] += group.nodes * int(known[f"vcpus {group.machine}"])
    return [
        Quota(
            f"for {name} in {region}",
            vcpus,
            client.get_service_quota(ServiceCode="ec2", QuotaCode=code)["Quota"]["Value"],
            f"https://{region}.console.aws.amazon.com/servicequotas/home/services/ec2/quotas/{code}",
        )
        for (name, code), vcpus in needed.items()
    ]
