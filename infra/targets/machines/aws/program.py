"""Builds the Pulumi program for EC2."""

from __future__ import annotations

import base64
from typing import Any

from gpuflow.core.job.clouds import AwsTarget, NodeGroup
from gpuflow.infra.pulumi.resources import Ref, Resource, Secret
from gpuflow.infra.remote.commands import script, with_variables
from gpuflow.infra.targets.billing import aws_catalog as catalog
from gpuflow.infra.targets.billing.vendor import NODE_TAG
from gpuflow.infra.targets.machines.cloud import contract
from gpuflow.infra.targets.machines.cloud.guest import SCRATCH

# By default the provider retries a lack of capacity for most of an hour, and says nothing.
_MAX_RETRIES = 5
_ALL_TRAFFIC = {"protocol": "-1", "from_port": 0, "to_port": 0}


class Program:
    def __init__(self, target: AwsTarget, spec: contract.StackSpec) -> None:
        self._target, self._spec = target, spec
        provider = {"region": catalog.region_of(spec.zone), "max_retries": _MAX_RETRIES}
        self.resources = [Resource("pulumi:providers:aws", "aws", provider)]
        self._vpc, self._subnet = self._network()
        self._network_names = tuple(each.name for each in self.resources[1:])
        self._security_group()
        self._is_clustered = catalog.has_placement_group(target)
        if self._is_clustered:
            self._add(
                "PlacementGroup", "placement", name=spec.name("placement"), strategy="cluster"
            )
        for group in spec.groups:
            self._template(group)
        for name, group in spec.nodes.items():
            self._instance(name, group)

    def _tags(self, name: str) -> dict[str, str]:
        return {"Name": self._spec.name(name), **self._target.tags, **self._spec.tags}

    def _add(self, kind: str, resource: str, /, **inputs: Any) -> Ref:
        self.resources.append(
            Resource(_type(kind), resource, {**inputs, "tags": self._tags(resource)})
        )
        return Ref(resource)

    def _network(self) -> tuple[Ref | str, Ref | str]:
        if self._target.network.subnet:
            return self._spec.known["vpc"], self._spec.known["subnet"]
        vpc = self._add("Vpc", "vpc", cidr_block=contract.OWN_RANGE, enable_dns_hostnames=True)
        subnet = self._add(
            "Subnet",
            "subnet",
            vpc_id=vpc,
            cidr_block=contract.OWN_RANGE,
            availability_zone=self._spec.zone,
        )
        gateway = self._add("InternetGateway", "gateway", vpc_id=vpc)
        way_out = {"cidr_block": "0.0.0.0/0", "gateway_id": gateway}
        routes = self._add("RouteTable", "routes", vpc_id=vpc, routes=[way_out])
        link = {"subnet_id": subnet, "route_table_id": routes}
        self.resources.append(Resource(_type("RouteTableAssociation"), "routing", link))
        return vpc, subnet

    def _security_group(self) -> None:
        sources = self._spec.ssh_sources(self._target)
        ssh = {"protocol": "tcp", "from_port": 22, "to_port": 22, "cidr_blocks": sources}
        self._add(
            "SecurityGroup",
            "security",
            name=self._spec.name("security"),
            description="SSH, and all traffic between the nodes",
            vpc_id=self._vpc,
            ingress=[ssh, _ALL_TRAFFIC | {"self": True}],
            # EFA's traffic is not IP, and so needs the rule that names the group.
            egress=[_ALL_TRAFFIC | {"cidr_blocks": ["0.0.0.0/0"]}, _ALL_TRAFFIC | {"self": True}],
        )

    def _reservation(self, group: NodeGroup) -> dict[str, Any] | None:
        if not group.reservation:
            return None
        chosen: Ref | str | bool = group.reservation
        if chosen is True:
            chosen = self._add(
                "CapacityReservation",
                f"{group.name}-reserved",
                instance_type=group.machine,
                instance_platform="Linux/UNIX",
                availability_zone=self._spec.zone,
                instance_count=group.nodes,
                instance_match_criteria="targeted",
                end_date_type="limited",
                end_date=self._spec.time(contract.RESERVATION_LAG_SECONDS),
                placement_group_arn=Ref("placement", "arn") if self._is_clustered else None,
            )
        return {"capacity_reservation_target": {"capacity_reservation_id": chosen}}

    def _market(self, group: NodeGroup) -> dict[str, Any] | None:
        if group.spot:
            return {"market_type": "spot", "spot_options": {"spot_instance_type": "one-time"}}
        is_block = self._spec.known.get(f"type {group.reservation}") == "capacity-block"
        return {"market_type": "capacity-block"} if is_block else None

    def _template(self, group: NodeGroup) -> None:
        """Add a launch template, since the provider applies some Instance inputs too late."""
        target, spec = self._target, self._spec
        scratch = []
        if target.instance_store:
            scratch.append(with_variables("guest_instance_store.sh", MOUNT=SCRATCH))
        boot = spec.boot_script(script("guest_poweroff.sh").decode(), *scratch)
        disk = {
            "volume_size": catalog.volume_gb(group),
            "volume_type": "gp3",
            "throughput": target.disk_mbps,
            "encrypted": "true",
            "delete_on_termination": "true",
        }
        tagged = [
            "instance",
            "volume",
            "network-interface",
            *(["spot-instances-request"] if group.spot else []),
        ]
        profile = target.instance_profile or spec.known.get(contract.IDENTITY)
        self._add(
            "LaunchTemplate",
            f"{group.name}-template",
            name=spec.name(f"{group.name}-template"),
            image_id=self._known("image", group),
            instance_type=group.machine,
            block_device_mappings=[{"device_name": self._known("root", group), "ebs": disk}],
            network_interfaces=self._interfaces(group),
            placement={"group_name": Ref("placement", "name")} if self._is_clustered else None,
            capacity_reservation_specification=self._reservation(group),
            instance_market_options=self._market(group),
            # A one-time spot instance terminates anyway, and refuses to be told so.
            instance_initiated_shutdown_behavior=None if group.spot else "terminate",
            iam_instance_profile=profile
            and {"arn" if profile.startswith("arn:") else "name": profile},
            metadata_options={"http_endpoint": "enabled", "http_tokens": "required"},
            user_data=Secret(base64.b64encode(boot.encode()).decode()),
            tag_specifications=[
                {"resource_type": kind, "tags": self._tags(group.name)} for kind in tagged
            ],
        )

    def _known(self, what: str, group: NodeGroup) -> str:
        return self._spec.known[f"{what} of {group.name}"]

    def _efa_cards(self, group: NodeGroup) -> range:
        """Return the numbers of the network cards with EFA. EC2's count overrides our table's."""
        count = catalog.efa_cards(self._target, group)
        count = count and (int(self._spec.known.get(f"efa {group.machine}", 0)) or count)
        first = catalog.FIRST_EFA_CARD.get(group.machine, 0) if count else 0
        return range(first, first + count)

    def _interfaces(self, group: NodeGroup) -> list[dict[str, Any]]:
        cards = self._efa_cards(group)
        shared = {
            "subnet_id": self._subnet,
            "security_groups": [Ref("security")],
            "delete_on_termination": "true",
        }
        is_public = str(not self._target.network.private).lower()
        first: dict[str, Any] = {
            "device_index": 0,
            "interface_type": "efa" if 0 in cards else None,
            # With several interfaces EC2 assigns no public address.
            "associate_public_ip_address": None if cards.stop > 1 else is_public,
        }
        further: list[dict[str, Any]] = [
            {"network_card_index": card, "device_index": 1, "interface_type": "efa-only"}
            for card in range(1, cards.stop)
        ]
        return [shared | each for each in (first, *further)]

    def _instance(self, name: str, group: NodeGroup) -> None:
        template = {"id": Ref(f"{group.name}-template"), "version": "$Latest"}
        inputs = {"launch_template": template, "tags": self._tags(name) | {NODE_TAG: name}}
        # The provider reads the boot script back, and that holds the host key.
        hidden = "user_data", "user_data_base64"
        self.resources.append(
            Resource(_type("Instance"), name, inputs, self._network_names, secret_outputs=hidden)
        )
        if self._efa_cards(group).stop > 1 and not self._target.network.private:
            address = {
                "domain": "vpc",
                "network_interface": Ref(name, "primary_network_interface_id"),
                "tags": self._tags(name),
            }
            self.resources.append(
                Resource(_type("Eip"), f"{name}-address", address, follows_changes=True)
            )


def _type(kind: str) -> str:
    return f"aws:ec2/{kind[0].lower()}{kind[1:]}:{kind}"
