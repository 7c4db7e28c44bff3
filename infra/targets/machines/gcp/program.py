"""Builds the Pulumi program for Compute Engine."""

from __future__ import annotations

import json
import time
from importlib.resources import files
from typing import Any

from gpuflow.core.job.clouds import GcpTarget, NodeGroup
from gpuflow.infra.pulumi.resources import Ref, Resource, Secret
from gpuflow.infra.targets.billing import gcp_catalog as catalog
from gpuflow.infra.targets.billing.vendor import NODE_TAG
from gpuflow.infra.targets.machines.cloud import contract
from gpuflow.infra.targets.machines.cloud.guest import python_ender

_RESERVATION_KEY = "compute.googleapis.com/reservation-name"
_LARGE_MTU = 8896
_SHORTEST_FLEX_SECONDS = 600
_NOTICE_SECONDS = 120


def program(target: GcpTarget, spec: contract.StackSpec) -> list[Resource]:
    provider = Resource("pulumi:providers:gcp", "gcp", {"project": target.project})
    firewall = _firewall(target, spec)
    return [
        provider,
        *([] if target.network.subnet else _network(spec)),
        *firewall,
        *(_reservation(spec, group) for group in spec.groups if group.reservation is True),
        *(_instance(target, spec, name, firewall) for name in spec.nodes),
    ]


def _described(kind: str, spec: contract.StackSpec, name: str, **inputs: Any) -> Resource:
    """Return a resource that takes no labels, with our tags in its description."""
    named = {"name": spec.name(name), "description": json.dumps(spec.tags)}
    return Resource(f"gcp:compute/{kind.lower()}:{kind}", name, named | inputs)


def _network(spec: contract.StackSpec) -> list[Resource]:
    mtu = _LARGE_MTU if any(map(catalog.needs_gvnic, spec.groups)) else None
    return [
        _described("Network", spec, "network", auto_create_subnetworks=False, mtu=mtu),
        _described(
            "Subnetwork",
            spec,
            "subnet",
            network=Ref("network"),
            region=catalog.region_of(spec.zone),
            ip_cidr_range=contract.OWN_RANGE,
            private_ip_google_access=True,
        ),
    ]


def _firewall(target: GcpTarget, spec: contract.StackSpec) -> list[Resource]:
    network = spec.known["network"] if target.network.subnet else Ref("network")

    def rule(name: str, priority: int, **inputs: Any) -> Resource:
        scope = {"network": network, "target_tags": [spec.prefix], "priority": priority}
        return _described("Firewall", spec, name, direction="INGRESS", **scope, **inputs)

    sources = spec.ssh_sources(target)
    everything = [{"protocol": "all"}]
    rules = [
        rule("peers", 10, source_tags=[spec.prefix], allows=everything),
        rule("ssh", 10, source_ranges=sources, allows=[{"protocol": "tcp", "ports": ["22"]}]),
    ]
    if target.network.subnet:
        # The network's own rules may open SSH to everyone, as the default network's do.
        rules.append(rule("others", 20, source_ranges=["0.0.0.0/0"], denies=everything))
    return rules


def _reservation(spec: contract.StackSpec, group: NodeGroup) -> Resource:
    gpus = catalog.attached_gpus(group) or catalog.own_gpus(group.machine)
    accelerators = gpus and [{"accelerator_type": gpus[0], "accelerator_count": gpus[1]}]
    properties = {"machine_type": group.machine, "guest_accelerators": accelerators}
    return _described(
        "Reservation",
        spec,
        f"{group.name}-reserved",
        zone=spec.zone,
        specific_reservation_required=True,
        specific_reservation={"count": group.nodes, "instance_properties": properties},
        delete_at_time=spec.time(contract.RESERVATION_LAG_SECONDS),
    )


def _own_reservations(spec: contract.StackSpec) -> list[str]:
    return [spec.name(f"{each.name}-reserved") for each in spec.groups if each.reservation is True]


def _instance(
    target: GcpTarget, spec: contract.StackSpec, name: str, firewall: list[Resource]
) -> Resource:
    group, labels = spec.nodes[name], {**target.tags, **spec.tags, NODE_TAG: name}
    attached = catalog.attached_gpus(group)
    disk = {"size": group.disk_gb, "type": catalog.disk_type(group), "labels": labels}
    interface = {
        "subnetwork": spec.known["subnet"] if target.network.subnet else Ref("subnet"),
        "access_configs": None if target.network.private else [{"network_tier": "PREMIUM"}],
        "nic_type": "GVNIC" if catalog.needs_gvnic(group) else None,
    }
    account = target.service_account or spec.known.get(contract.IDENTITY)
    ender = python_ender(files(__package__) / "delete.py", *_own_reservations(spec))
    inputs = {
        "name": spec.name(name),
        "zone": spec.zone,
        "machine_type": group.machine,
        "guest_accelerators": attached and [{"type": attached[0], "count": attached[1]}],
        "boot_disk": {
            "auto_delete": True,
            "initialize_params": {"image": catalog.image_of(group), **disk},
        },
        "network_interfaces": [interface],
        "tags": [spec.prefix],
        "labels": labels,
        "scheduling": _scheduling(target, spec, group),
        "reservation_affinity": {"type": "NO_RESERVATION"}
        if target.flex_start
        else _affinity(group),
        "service_account": account and {"email": account, "scopes": ["cloud-platform"]},
        "metadata": {"block-project-ssh-keys": "true", "enable-oslogin": "false"},
        "metadata_startup_script": Secret(spec.boot_script(ender)),
    }
    after = tuple(rule.name for rule in firewall)
    return Resource("gcp:compute/instance:Instance", name, inputs, after)


def _scheduling(target: GcpTarget, spec: contract.StackSpec, group: NodeGroup) -> dict[str, Any]:
    # A machine with a GPU cannot migrate, and an E2 on demand has to.
    migrates = group.machine.startswith("e2-") and not group.spot
    usual: dict[str, Any] = {
        "provisioning_model": "SPOT" if group.spot else "STANDARD",
        "preemptible": group.spot,
        "automatic_restart": not group.spot,
        "on_host_maintenance": "MIGRATE" if migrates else "TERMINATE",
        "instance_termination_action": "DELETE",
    }
    if group.spot:
        # Otherwise the only warning is the shutdown itself, of at most 30 seconds.
        usual["preemption_notice_duration"] = {"seconds": _NOTICE_SECONDS}
    if target.flex_start:
        # It takes only a duration, which counts from the start. The machine's timer ends it sooner.
        seconds = max(_SHORTEST_FLEX_SECONDS, spec.deadline - int(time.time()))
        flex = {"provisioning_model": "FLEX_START", "max_run_duration": {"seconds": seconds}}
        return usual | flex | {"automatic_restart": False}
    is_dense = spec.known.get(f"type {group.reservation}") == "DENSE"
    if isinstance(group.reservation, str) and (is_dense or catalog.is_only_bound(group)):
        # GCP ends these with their reservation, so the deadline is left to the machine's timer.
        return usual | {"provisioning_model": "RESERVATION_BOUND"}
    return usual | {"termination_time": spec.time()}


def _affinity(group: NodeGroup) -> dict[str, Any] | None:
    """Tie an instance to its reservation. Otherwise it would not use that, and both would bill."""
    if not group.reservation:
        return None
    name = Ref(f"{group.name}-reserved", "name") if group.reservation is True else group.reservation
    specific = {"key": _RESERVATION_KEY, "values": [name]}
    return {"type": "SPECIFIC_RESERVATION", "specific_reservation": specific}
