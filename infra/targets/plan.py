"""What a job would create and cost."""

from __future__ import annotations

import math
import time
from collections import UserDict
from dataclasses import dataclass, field
from typing import Any

from gpuflow.core.job.clouds import CloudTarget, NodeGroup, RentedTarget
from gpuflow.core.job.schema import Job
from gpuflow.core.job.targets import AnyTarget
from gpuflow.core.run.budget import longest_seconds, seconds_left
from gpuflow.core.units import duration
from gpuflow.infra.pulumi.resources import Resource, filled_in
from gpuflow.infra.targets.cloud.request import hourly_cost, node_price, nodes_of, resources_for
from gpuflow.infra.targets.managed.contract import Submission
from gpuflow.infra.targets.preflight import check_targets
from gpuflow.infra.targets.registry import cloud_of, platform_of

_LEFT_OUT = "Left out: traffic, the store, taxes, discounts and other regions' prices."


@dataclass(frozen=True)
class GroupPlan:
    name: str
    nodes: int
    machine: str
    gpus: int | None
    disk_gb: int
    spot: bool
    hourly_cost: float | None


@dataclass(frozen=True)
class TargetPlan:
    target: str
    nodes: int
    hourly_cost: float | None = 0
    zones: list[str] = field(default_factory=list)
    groups: list[GroupPlan] = field(default_factory=list)
    resources: list[dict[str, Any]] = field(default_factory=list)
    request: dict[str, Any] | None = None
    deadline: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    targets: list[TargetPlan]
    max_cost: float | None
    max_duration: float | None


def plan_for(job: Job) -> Plan:
    check_targets(job)
    targets = [_target_plan(job, each) for each in job.targets().values()]
    longest = longest_seconds(job)
    dearest = max(math.inf if each.hourly_cost is None else each.hourly_cost for each in targets)
    most = min(job.limits.max_cost or math.inf, dearest and dearest * longest / 3600)
    return Plan(targets, _finite(round(most, 2)), _finite(longest))


class _LookedUpLater(UserDict[str, str]):
    def __missing__(self, key: str) -> str:
        return f"<{key}>"


def _target_plan(job: Job, target: AnyTarget) -> TargetPlan:
    if isinstance(target, CloudTarget):
        return _cloud_plan(job, target)
    if isinstance(target, RentedTarget):
        return _platform_plan(job, target)
    return TargetPlan(target.kind, target.node_count, notes=["Nothing is rented."])


def _platform_plan(job: Job, target: RentedTarget) -> TargetPlan:
    platform, cost = platform_of(target.kind), hourly_cost(target)
    seconds, zones = seconds_left(job, cost)[0], target.zones_to_try
    mount = platform.exchange(target, job.store or "", "store")[1]
    pad = "<pad>" if job.environment.secrets else ""
    deadline = int(time.time() + seconds)
    submission = Submission(
        job, "store", "run", 1, zones[0], deadline, _LookedUpLater(), mount, pad
    )
    return TargetPlan(
        target.kind,
        target.node_count,
        cost,
        zones,
        resources=_shown(platform.program(target, submission)),
        request=platform.request(target, submission),
        deadline=f"After {duration(seconds)}, {platform.deadline_terms}",
        notes=[f"Prices: {platform.price_terms} {_LEFT_OUT}"],
    )


def _shown(resources: list[Resource]) -> list[dict[str, Any]]:
    return [
        {"type": each.type, "name": each.name, "inputs": filled_in(each.inputs, str, str)}
        for each in resources
    ]


def _cloud_plan(job: Job, target: CloudTarget) -> TargetPlan:
    cloud, cost = cloud_of(target.kind), hourly_cost(target)
    seconds = seconds_left(job, cost)[0]
    resources = resources_for(
        target,
        store_id="store",
        run_id="run",
        number=1,
        zone=target.zones[0],
        deadline=int(time.time() + seconds),
        nodes=nodes_of(target),
        known=_LookedUpLater(),
        login_public="<login key>",
        host_private="<host key>",
    )
    return TargetPlan(
        target.kind,
        target.node_count,
        cost,
        target.zones,
        [_group_plan(target, group) for group in target.node_groups()],
        _shown(resources),
        deadline=f"After {duration(seconds)}, {cloud.deadline_terms}",
        notes=[f"Prices: {cloud.price_terms} {_LEFT_OUT}", *_warnings(target)],
    )


def _group_plan(target: CloudTarget, group: NodeGroup) -> GroupPlan:
    gpus, price = cloud_of(target.kind).offer(target, group).gpus, node_price(target, group)
    cost = price and round(price * group.nodes, 4)
    return GroupPlan(group.name, group.nodes, group.machine, gpus, group.disk_gb, group.spot, cost)


def _warnings(target: CloudTarget) -> list[str]:
    groups = target.node_groups()
    unpriced = [group.machine for group in groups if node_price(target, group) is None]
    notes = {
        "Spot machines are counted at the on-demand price, which is the most that they cost.": any(
            group.spot and not group.price for group in groups
        ),
        f"The price of {', '.join(unpriced)} is not known. Set price to have costs.": unpriced,
        "An existing reservation bills for itself, before and after the run too.": any(
            isinstance(group.reservation, str) for group in groups
        ),
        "allow_from opens SSH to the whole internet.": "0.0.0.0/0" in target.allow_from,
    }
    return [text for text, applies in notes.items() if applies]


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
