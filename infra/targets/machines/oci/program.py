"""Builds the Pulumi program for OCI."""

from __future__ import annotations

import base64
from importlib.resources import files
from typing import Any

from gpuflow.core.job.clouds import NodeGroup, OciTarget
from gpuflow.infra.pulumi.resources import Ref, Resource, Secret
from gpuflow.infra.remote.commands import with_variables
from gpuflow.infra.targets.billing.vendor import NODE_TAG
from gpuflow.infra.targets.machines.cloud.contract import OWN_RANGE, StackSpec
from gpuflow.infra.targets.machines.cloud.guest import python_ender

_AUTH = {
    "api_key": "ApiKey",
    "security_token": "SecurityToken",
    "instance_principal": "InstancePrincipal",
}
_RDMA_PLUGINS = "Compute HPC RDMA Authentication", "Compute HPC RDMA Auto-Configuration"
# By default the provider retries a lack of capacity, which is a 500, for ten minutes.
_RETRY_SECONDS = 90
_TCP = "6"
_ANYWHERE = {"destination": "0.0.0.0/0", "destination_type": "CIDR_BLOCK"}


class Program:
    def __init__(self, target: OciTarget, spec: StackSpec) -> None:
        self._target, self._spec, self._domain = target, spec, spec.known["availability domain"]
        provider = {
            "region": target.region,
            "auth": _AUTH[target.auth or "api_key"],
            "config_file_profile": None if target.auth == "instance_principal" else target.profile,
            "retry_duration_seconds": _RETRY_SECONDS,
        }
        self.resources = [Resource("pulumi:providers:oci", "oci", provider)]
        self._peers = spec.known["subnet range"] if target.network.subnet else OWN_RANGE
        vcn, self._subnet = self._network()
        self._rules = self._security_group(vcn)
        if target.rdma == "cluster_network":
            self._cluster_network(spec.groups[0])
            return
        cluster = None
        if target.rdma:
            cluster = self._add("ComputeCluster", "cluster", availability_domain=self._domain)
        for name, group in spec.nodes.items():
            self._instance(name, group, cluster)

    def _labelled(self, name: str) -> dict[str, Any]:
        return {
            "display_name": self._spec.name(name),
            "freeform_tags": {**self._target.tags, **self._spec.tags},
            "defined_tags": self._target.defined_tags or None,
        }

    def _add(self, kind: str, name: str, after: tuple[str, ...] = (), **inputs: Any) -> Ref:
        common = {"compartment_id": self._target.compartment, **self._labelled(name)}
        self.resources.append(Resource(_type(kind), name, common | inputs, after))
        return Ref(name)

    def _network(self) -> tuple[Ref | str, Ref | str]:
        if self._target.network.subnet:
            return self._spec.known["vcn"], self._target.network.subnet[0]
        vcn = self._add("Vcn", "vcn", cidr_blocks=[OWN_RANGE], dns_label="gpuflow")
        gateway = self._add("InternetGateway", "gateway", vcn_id=vcn, enabled=True)
        way_out = _ANYWHERE | {"network_entity_id": gateway}
        routes = self._add("RouteTable", "routes", vcn_id=vcn, route_rules=[way_out])
        # In place of the default list, which opens SSH to everyone. Path MTU discovery needs this.
        too_big = {"protocol": "1", "source": "0.0.0.0/0", "icmp_options": {"type": 3, "code": 4}}
        closed = self._add("SecurityList", "closed", vcn_id=vcn, ingress_security_rules=[too_big])
        subnet = self._add(
            "Subnet",
            "subnet",
            vcn_id=vcn,
            cidr_block=OWN_RANGE,
            dns_label="nodes",
            route_table_id=routes,
            security_list_ids=[closed],
        )
        return vcn, subnet

    def _security_group(self, vcn: Ref | str) -> tuple[str, ...]:
        group = self._add("NetworkSecurityGroup", "security", vcn_id=vcn)
        ssh = {"protocol": _TCP, "tcp_options": {"destination_port_range": {"min": 22, "max": 22}}}
        rules: dict[str, dict[str, Any]] = {
            "out": {"direction": "EGRESS", **_ANYWHERE},
            "peers": {"source": group, "source_type": "NETWORK_SECURITY_GROUP"},
        }
        for index, source in enumerate(self._spec.ssh_sources(self._target)):
            rules[f"ssh_{index}"] = {"source": source, "source_type": "CIDR_BLOCK", **ssh}
        usual = {"network_security_group_id": group, "direction": "INGRESS", "protocol": "all"}
        kind = _type("NetworkSecurityGroupSecurityRule")
        self.resources += [Resource(kind, name, usual | rule) for name, rule in rules.items()]
        return tuple(rules)

    def _launch(self, group: NodeGroup, is_public: object, cluster: str = "") -> dict[str, Any]:
        boot = self._spec.boot_script(
            python_ender(files(__package__) / "terminate.py", cluster),
            with_variables("guest_oci.sh", PEERS=self._peers),
        )
        plugins = [{"name": name, "desired_state": "ENABLED"} for name in _RDMA_PLUGINS]
        return {
            "availability_domain": self._domain,
            "shape": group.machine,
            "metadata": {"user_data": Secret(base64.b64encode(boot.encode()).decode())},
            "agent_config": {"plugins_configs": plugins} if self._target.rdma else None,
            "instance_options": {"are_legacy_imds_endpoints_disabled": True},
            "create_vnic_details": {
                **self._labelled(group.name),
                "subnet_id": self._subnet,
                "nsg_ids": [Ref("security")],
                "assign_public_ip": is_public,
            },
        }

    def _source(self, group: NodeGroup, image_key: str) -> dict[str, str]:
        image = self._spec.known[f"image {group.image} for {group.machine}"]
        size = str(group.disk_gb)
        return {"source_type": "image", image_key: image, "boot_volume_size_in_gbs": size}

    def _instance(self, name: str, group: NodeGroup, cluster: Ref | None) -> None:
        preempt = {"preemption_action": {"type": "TERMINATE", "preserve_boot_volume": False}}
        self._add(
            "Instance",
            name,
            self._rules,
            # This is a string here, and a boolean in an instance configuration.
            **self._launch(group, str(not self._target.network.private).lower()),
            source_details=self._source(group, "source_id"),
            compute_cluster_id=cluster,
            preemptible_instance_config=preempt if group.spot else None,
            preserve_boot_volume=False,
            freeform_tags=self._labelled(name)["freeform_tags"] | {NODE_TAG: name},
        )

    def _cluster_network(self, group: NodeGroup) -> None:
        launch = {
            "compartment_id": self._target.compartment,
            **self._labelled(group.name),
            **self._launch(group, not self._target.network.private, self._spec.name("cluster")),
            "source_details": self._source(group, "image_id"),
        }
        details = {"instance_type": "compute", "launch_details": launch}
        template = self._add("InstanceConfiguration", "template", instance_details=details)
        pool = {
            "instance_configuration_id": template,
            "size": group.nodes,
            **self._labelled("pool"),
        }
        placement = {
            "availability_domain": self._domain,
            "primary_vnic_subnets": {"subnet_id": self._subnet},
        }
        self._add(
            "ClusterNetwork",
            "cluster",
            self._rules,
            instance_pools=[pool],
            placement_configuration=placement,
        )


def _type(kind: str) -> str:
    return f"oci:Core/{kind[0].lower()}{kind[1:]}:{kind}"
