"""Checks who the user is to Google, what they may do in a project, and its quotas of GPUs."""

from __future__ import annotations

from collections import Counter
from typing import Any

from gpuflow.core.job.clouds import GcpTarget
from gpuflow.infra.targets.billing import gcp_catalog as catalog
from gpuflow.infra.targets.billing.catalog import short_name
from gpuflow.infra.targets.billing.google import quota_page
from gpuflow.infra.targets.billing.vendor import Quota

_FOR_MACHINES = (
    *("instances.create", "instances.delete", "instances.setLabels", "instances.setMetadata"),
    *("instances.setTags", "disks.create", "firewalls.create", "firewalls.delete"),
)
_FOR_A_NETWORK = "networks.create", "networks.delete", "subnetworks.create", "subnetworks.delete"


def needed_permissions(target: GcpTarget) -> list[str]:
    names = [*_FOR_MACHINES, *(() if target.network.subnet else _FOR_A_NETWORK)]
    if any(group.reservation is True for group in target.node_groups()):
        names += ["reservations.create", "reservations.delete"]
    return [f"compute.{name}" for name in names]


def gpu_quotas(target: GcpTarget, region: Any, project: Any) -> list[Quota]:
    """Return the GPU quotas that the target needs, from the region's and the project's."""
    needed, page = Counter[tuple[str, bool]](), quota_page(str(target.project))
    for group in target.node_groups():
        gpus = catalog.attached_gpus(group) or catalog.own_gpus(group.machine)
        # A reservation that exists has been counted already.
        if gpus and not isinstance(group.reservation, str):
            metric = f"NVIDIA_{short_name(gpus[0]).upper().replace('-', '_')}_GPUS"
            needed[metric, group.spot or target.flex_start] += group.nodes * gpus[1]
    known, quotas = {each.metric: each for each in region.quotas}, []
    for (metric, is_preemptible), count in needed.items():
        own = known.get(f"PREEMPTIBLE_{metric}")
        # With no preemptible quota, such machines count against the usual one.
        if found := own if is_preemptible and own and own.limit else known.get(metric):
            name = f"{found.metric} in {region.name}"
            quotas.append(Quota(name, count, found.limit, page, found.usage))
        else:
            quotas.append(Quota(f"GPUs per GPU family in {region.name}", count, None, page))
    for each in project.quotas if needed else ():
        if each.metric == "GPUS_ALL_REGIONS" and each.limit >= 0:
            quotas.append(Quota(each.metric, needed.total(), each.limit, page, each.usage))
    return quotas
