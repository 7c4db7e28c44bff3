"""Looks up, lists and deletes resources in an AWS region, through boto3."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple

import boto3
import jmespath
from botocore.config import Config
from botocore.exceptions import ClientError

from gpuflow.core import clock
from gpuflow.core.errors import GpuflowError, NoCapacity, TryAgain
from gpuflow.core.job.clouds import AwsTarget
from gpuflow.core.run.cluster import Place
from gpuflow.core.store.s3 import address_of, federation_token, statements_for
from gpuflow.infra.targets.billing.aws_catalog import IMAGES, image_of
from gpuflow.infra.targets.billing.errors import Denied
from gpuflow.infra.targets.billing.vendor import (
    DEADLINE_TAG,
    RUN_TAG,
    STORE_TAG,
    CloudResource,
    Quota,
    SignIn,
    State,
)
from gpuflow.infra.targets.machines.aws import bucket, identity
from gpuflow.infra.targets.machines.aws.preflight import dry_runs, vcpu_quotas
from gpuflow.infra.targets.machines.cloud.contract import MachineAccount
from gpuflow.training.formats.grant import BY_ROLE, Grant, Scope

_CONFIG = Config(connect_timeout=10, read_timeout=60, retries={"mode": "standard"})
# A change in IAM usually holds within seconds.
_SETTLE_SECONDS = 120


class _Kind(NamedTuple):
    # EC2's plural for it: describe_NAME lists it.
    name: str
    items: str
    id: str
    delete: str
    bills: bool = False


# In the order of deletion.
_KINDS = {
    "instance": _Kind(
        "instances", "Reservations[].Instances[]", "InstanceId", "terminate_instances", True
    ),
    "volume": _Kind("volumes", "Volumes", "VolumeId", "delete_volume", True),
    "address": _Kind("addresses", "Addresses", "AllocationId", "release_address", True),
    "reservation": _Kind(
        *("capacity_reservations", "CapacityReservations", "CapacityReservationId"),
        *("cancel_capacity_reservation", True),
    ),
    "network interface": _Kind(
        "network_interfaces", "NetworkInterfaces", "NetworkInterfaceId", "delete_network_interface"
    ),
    "launch template": _Kind(
        "launch_templates", "LaunchTemplates", "LaunchTemplateId", "delete_launch_template"
    ),
    "placement group": _Kind(
        "placement_groups", "PlacementGroups", "GroupName", "delete_placement_group"
    ),
    "security group": _Kind(
        "security_groups", "SecurityGroups", "GroupId", "delete_security_group"
    ),
    "subnet": _Kind("subnets", "Subnets", "SubnetId", "delete_subnet"),
    "route table": _Kind("route_tables", "RouteTables", "RouteTableId", "delete_route_table"),
    "internet gateway": _Kind(
        "internet_gateways", "InternetGateways", "InternetGatewayId", "delete_internet_gateway"
    ),
    "vpc": _Kind("vpcs", "Vpcs", "VpcId", "delete_vpc"),
}
# EC2 lists these for an hour or more.
_GONE = ("terminated", "deleted", "cancelled", "expired", "failed")
_ABSENT = (
    "InvalidAMIID",
    "ParameterNotFound",
    "InvalidCapacityReservationId",
    "InvalidInstanceType",
)
_STATES: dict[str, State] = {
    "pending": "starting",
    **dict.fromkeys(("stopping", "stopped"), "stopped"),
    **dict.fromkeys(("shutting-down", "deleting"), "going"),
}


class CloudAccount(MachineAccount):
    def __init__(self, place: Place) -> None:
        self._session = boto3.Session(region_name=place["region"])
        self._identity = self._client("sts").get_caller_identity()
        account = self._identity["Account"]
        if place.get("account", account) != account:
            # An empty listing there would wrongly confirm that the machines are gone.
            raise Denied(
                f"The run's machines are in the AWS account {place['account']}, and these "
                f"credentials are for {account}. Set AWS_PROFILE."
            )
        self.place, self._ec2 = place | {"account": account}, self._client("ec2")

    def sign_in(self) -> SignIn:
        credentials = self._session.get_credentials()
        # A role's are renewed for as long as what they come from lasts.
        is_renewed = credentials.method in (
            "iam-role",
            "container-role",
            "assume-role-with-web-identity",
        )
        ends = os.environ.get("AWS_CREDENTIAL_EXPIRATION") if credentials.method == "env" else None
        return SignIn(
            self._identity["Arn"],
            bool(credentials.token) and not is_renewed,
            datetime.fromisoformat(ends).timestamp() if ends else None,
        )

    def permissions(
        self, target: AwsTarget, zone: str, known: Mapping[str, str]
    ) -> dict[str, bool]:
        return dry_runs(self._ec2, target, known)

    def quotas(self, target: AwsTarget, zone: str, known: Mapping[str, str]) -> list[Quota]:
        return vcpu_quotas(self._client("service-quotas"), target, known)

    def zones_offering(self, target: AwsTarget) -> list[str]:
        def zones_of(machine: str) -> set[str]:
            pages = self._ec2.get_paginator("describe_instance_type_offerings").paginate(
                LocationType="availability-zone",
                Filters=[{"Name": "instance-type", "Values": [machine]}],
            )
            # The names of local zones are longer, and they have other prices.
            return {z for z in pages.search("InstanceTypeOfferings[].Location") if z[:-1] == region}

        region = self.place["region"]
        return list(set.intersection(*(zones_of(each.machine) for each in target.node_groups())))

    def look_up(self, target: AwsTarget, zone: str) -> dict[str, str]:
        known = self._subnet(target.network.subnet, zone) if target.network.subnet else {}
        for group in target.node_groups():
            image = self._image(image_of(group))
            known[f"image of {group.name}"] = image["ImageId"]
            known[f"root of {group.name}"] = image["RootDeviceName"]
            known |= self._machine(group.machine)
            if isinstance(group.reservation, str):
                known[f"type {group.reservation}"] = self._reservation_type(group.reservation)
        return known

    def find(self, tag: str, value: str, only_instances: bool = False) -> list[CloudResource]:
        found = []
        for title in ["instance"] if only_instances else _KINDS:
            kind = _KINDS[title]
            for item in self._describe(kind, {"Name": f"tag:{tag}", "Values": [value]}):
                tags = {
                    each["Key"]: each["Value"]
                    for each in item.get("Tags") or item.get("TagSet", ())
                }
                state = item["State"]["Name"] if title == "instance" else item.get("State", "")
                # EC2 reads a filter's value as a pattern, so the tag is compared here too.
                if state not in _GONE and tags.get(tag) == value:
                    known_state = _STATES.get(state, "ready")
                    found.append(
                        CloudResource(title, item[kind.id], tags, kind.bills, known_state, item)
                    )
        roles = () if only_instances else identity.listed(self._client("iam"))
        return found + [each for each in roles if each.tags.get(tag) == value]

    def admit(self, store_id: str, run_id: str, source: str) -> bool:
        has_moved, wanted = False, {"Name": f"tag:{RUN_TAG}", "Values": [run_id]}
        for group in self._describe(_KINDS["security group"], wanted):
            if {"Key": STORE_TAG, "Value": store_id} not in group["Tags"]:
                continue
            found = jmespath.search("IpPermissions[?ToPort==`22`].IpRanges[].CidrIp", group) or []
            if source not in found:
                self._ec2.authorize_security_group_ingress(**_ssh_rule(group, [source]))
            if others := [each for each in found if each != source]:
                self._ec2.revoke_security_group_ingress(**_ssh_rule(group, others))
            has_moved |= found != [source]
        return has_moved

    def make_bucket(self, zone: str) -> str:
        return bucket.make_bucket(self._client("s3"), self.place["account"])

    def make_identity(
        self, target: AwsTarget, tags: Mapping[str, str], uses_bucket_until: float | None
    ) -> str | None:
        """Give the machines a role, unless they need no rights or a federation token will do."""
        has_reservation = any(group.reservation is True for group in target.node_groups())
        until = uses_bucket_until or (has_reservation and int(tags[DEADLINE_TAG]))
        if not until or self._has_token_until(until):
            return None
        return target.instance_profile or identity.create(self._client("iam"), tags)

    def bind(self, who: str, location: str, scope: Scope, until: float) -> Grant:
        url, region = address_of(location)
        settles_at = 0.0
        # A role of the user's is left as it is, and has to have the rights already.
        if identity.is_ours(who):
            statements = statements_for(location, scope, region)
            identity.allow(self._client("iam"), who, "store", statements, until)
            settles_at = clock.now() + _SETTLE_SECONDS
        return Grant("s3", until, {"": url}, BY_ROLE | {"region": region}, settles_at)

    def _has_token_until(self, until: float) -> bool:
        # Only an IAM user gets one, and asking as anybody else raises an alarm in some accounts.
        if ":user/" not in self._identity["Arn"]:
            return False
        trial = [{"Action": "sts:GetCallerIdentity", "Resource": "*"}]
        try:
            return federation_token(self.place["region"], trial, until)[1] > until - 60
        except TryAgain:
            raise
        except GpuflowError:
            return False

    def addresses(self, instance: CloudResource) -> tuple[str | None, str | None]:
        return instance.detail.get("PrivateIpAddress"), instance.detail.get("PublicIpAddress")

    def keep_disk(self, instance: CloudResource, keeps: bool) -> None:
        change: dict[str, Any] = {
            "InstanceInitiatedShutdownBehavior": {"Value": "stop" if keeps else "terminate"}
        }
        if _is_spot(instance):
            root = {"DeviceName": instance.detail["RootDeviceName"]}
            change = {"BlockDeviceMappings": [root | {"Ebs": {"DeleteOnTermination": not keeps}}]}
        self._ec2.modify_instance_attribute(InstanceId=instance.id, **change)

    def stop(self, instance: CloudResource) -> None:
        end = self._ec2.terminate_instances if _is_spot(instance) else self._ec2.stop_instances
        end(InstanceIds=[instance.id])

    def start(self, instance: CloudResource, until: float) -> None:
        self._ec2.start_instances(InstanceIds=[instance.id])

    def allow_ending(
        self, who: str | None, found: list[CloudResource], until: float
    ) -> dict[str, Any] | None:
        """Let the machines cancel the run's reservations. Powering off needs no right."""
        if not (own := [each for each in found if each.kind == "reservation"]):
            return None
        arns = [each.detail["CapacityReservationArn"] for each in own]
        allowed = {"Action": "ec2:CancelCapacityReservation", "Resource": arns}
        start = f"{self._ec2.meta.endpoint_url}/?Action=CancelCapacityReservation"
        region = self.place["region"]
        if who and identity.is_ours(who):
            identity.allow(self._client("iam"), who, "ending", [allowed], until)
        by_role = BY_ROLE | {"region": region}
        return {
            "urls": [f"{start}&CapacityReservationId={e.id}&Version=2016-11-15" for e in own],
            "credentials": by_role if who else federation_token(region, [allowed], until)[0],
        }

    def delete(self, found: CloudResource) -> None:
        if found.kind == identity.KIND:
            return identity.delete(self._client("iam"), found.id)
        kind = _KINDS[found.kind]
        if found.kind == "internet gateway":
            for each in found.detail.get("Attachments", ()):
                self._ec2.detach_internet_gateway(InternetGatewayId=found.id, VpcId=each["VpcId"])
        which = {"InstanceIds": [found.id]} if found.kind == "instance" else {kind.id: found.id}
        getattr(self._ec2, kind.delete)(**which)

    def _client(self, service: str) -> Any:
        return self._session.client(service, config=_CONFIG)

    def _describe(self, kind: _Kind, wanted: dict[str, Any]) -> Iterator[dict[str, Any]]:
        operation = f"describe_{kind.name}"
        if self._ec2.can_paginate(operation):
            pages = self._ec2.get_paginator(operation).paginate(Filters=[wanted])
        else:
            pages = [getattr(self._ec2, operation)(Filters=[wanted])]
        for page in pages:
            yield from jmespath.search(kind.items, page) or ()

    def _subnet(self, ids: list[str], zone: str) -> dict[str, str]:
        for subnet in self._describe(_KINDS["subnet"], {"Name": "subnet-id", "Values": ids}):
            if subnet["AvailabilityZone"] == zone:
                known = {"subnet": subnet["SubnetId"], "vpc": subnet["VpcId"]}
                return known | {"subnet range": subnet["CidrBlock"]}
        raise NoCapacity(f"aws {zone} cannot be used: it has none of network.subnet")

    def _machine(self, name: str) -> dict[str, str]:
        with _raising_if_absent(NoCapacity(f"aws {self.place['region']} does not offer {name}")):
            (about,) = self._ec2.describe_instance_types(InstanceTypes=[name])["InstanceTypes"]
        cards = about["NetworkInfo"].get("EfaInfo", {}).get("MaximumEfaInterfaces", 0)
        return {f"vcpus {name}": str(about["VCpuInfo"]["DefaultVCpus"]), f"efa {name}": str(cards)}

    def _reservation_type(self, name: str) -> str:
        missing = GpuflowError(f"reservation: {name} is not in {self.place['region']}")
        with _raising_if_absent(missing):
            found = self._ec2.describe_capacity_reservations(CapacityReservationIds=[name])
        if not found["CapacityReservations"]:
            raise missing
        return str(found["CapacityReservations"][0].get("ReservationType", "default"))

    def _image(self, name: str) -> dict[str, Any]:
        missing = GpuflowError(f"image: {name} is not in {self.place['region']}. Name one that is.")
        with _raising_if_absent(missing):
            image = IMAGES.get(name, name)
            if image.startswith("/"):
                image = self._client("ssm").get_parameter(Name=image)["Parameter"]["Value"]
            images: list[dict[str, Any]] = self._ec2.describe_images(ImageIds=[image])["Images"]
        if not images:
            raise missing
        return images[0]


def _ssh_rule(group: dict[str, Any], sources: list[str]) -> dict[str, Any]:
    ranges = [{"CidrIp": each} for each in sources]
    rule = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": ranges}
    return {"GroupId": group["GroupId"], "IpPermissions": [rule]}


def _is_spot(instance: CloudResource) -> bool:
    """Return whether this is a spot instance, which cannot be stopped to keep its disk."""
    return bool(instance.detail.get("InstanceLifecycle") == "spot")


@contextmanager
def _raising_if_absent(missing: GpuflowError) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if error.response["Error"]["Code"].startswith(_ABSENT):
            raise missing from None
        raise
