"""What a job asks of a cloud, and at what price. It needs no credentials and no network."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from gpuflow.core.job.clouds import CloudTarget, NodeGroup, RentedTarget
from gpuflow.infra.pulumi.resources import Resource
from gpuflow.infra.targets.cloud.contract import StackSpec, own_tags
from gpuflow.infra.targets.cloud.guest import boot_script
from gpuflow.infra.targets.registry import cloud_of, platform_of

# A run id ends with its time and a random part. GCP allows names of 63 characters.
_ID_CHARACTERS = 22


def nodes_of(target: CloudTarget) -> dict[str, NodeGroup]:
    return {name: group for group in target.node_groups() for name in group.node_names}


def node_price(target: CloudTarget, group: NodeGroup) -> float | None:
    offer = cloud_of(target.kind).offer(target, group)
    machine = group.price or offer.machine_price
    return None if machine is None else machine + offer.other_prices


def hourly_cost(target: RentedTarget) -> float | None:
    if not isinstance(target, CloudTarget):
        return platform_of(target.kind).hourly_cost(target)
    prices = [node_price(target, group) for group in nodes_of(target).values()]
    return None if None in prices else round(sum(filter(None, prices)), 4)


def resources_for(
    target: CloudTarget,
    *,
    store_id: str,
    run_id: str,
    number: int,
    zone: str,
    deadline: int,
    nodes: Mapping[str, NodeGroup],
    known: Mapping[str, str],
    login_public: str,
    host_private: str,
) -> list[Resource]:
    prefix = f"gpuflow-{run_id[-_ID_CHARACTERS:]}-{number}"
    tags = own_tags(store_id, run_id, deadline)
    boot = partial(boot_script, login_public, host_private, deadline)
    spec = StackSpec(prefix, zone, deadline, tags, nodes, known, boot)
    return cloud_of(target.kind).program(target, spec)
