"""Checks, prices and plans a job on a cloud, from what the cloud's own folder supplies."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from gpuflow.core.errors import BadInput
from gpuflow.core.job.clouds import CloudTarget, NodeGroup, RentedTarget
from gpuflow.core.job.schema import Job
from gpuflow.core.run.budget import seconds_left
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store
from gpuflow.core.units import duration
from gpuflow.infra.pulumi.install import providers_of
from gpuflow.infra.pulumi.resources import Resource, shown
from gpuflow.infra.targets.base import (
    Backend,
    GpuMachine,
    GroupPlan,
    Owner,
    Target,
    TargetPlan,
    Unsupported,
)
from gpuflow.infra.targets.checks import CheckResult
from gpuflow.infra.targets.cloud.accounts import require_sdk
from gpuflow.infra.targets.cloud.contract import Cloud, Vendor, ZoneState
from gpuflow.infra.targets.cloud.request import node_price, nodes_of, resources_for

_LEFT_OUT = "Left out: traffic, the store, taxes, discounts and other regions' prices."
_KEPT_DISKS = (
    "With a folder as the store, a machine that has begun to train keeps its disk at the deadline. "
    "That bills until its work is fetched, or `gpuflow down` gives it up."
)


class RentedBackend(Backend):
    """What clouds and managed platforms share."""

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor

    def check_installed(self) -> None:
        require_sdk(self.vendor)

    def check_access(
        self, job: Job, config: RentedTarget, is_thorough: bool
    ) -> Iterator[CheckResult]:
        # Imported here, so that a job's first checks need not wait for the SSH library.
        from gpuflow.infra.targets.cloud.preflight import Preflight

        seconds = seconds_left(job, self.hourly_cost(config))[0]
        providers = providers_of(each["type"] for each in self.plan(job, config, 0).resources)
        return Preflight(self.vendor, config, is_thorough).results(providers, seconds)

    def _planned_state(self, config: RentedTarget, seconds: float) -> ZoneState:
        """With placeholders for what a run looks up or draws."""
        where = {"number": 1, "place": {}, "zone": config.zones_to_try[0], "known": {}}
        state = ZoneState(
            **where, deadline=int(time.time() + seconds), salt="", login_public="<login key>"
        )
        state.known = _LookedUpLater()
        return state

    def _plan(
        self,
        config: RentedTarget,
        seconds: float,
        resources: list[Resource],
        notes: Iterable[str] = (),
        **rest: Any,
    ) -> TargetPlan:
        return TargetPlan(
            config.kind,
            config.node_count,
            self.hourly_cost(config),
            config.zones_to_try,
            resources=list(map(shown, resources)),
            deadline=f"After {duration(seconds)}, {self.vendor.deadline_terms}",
            notes=[f"Prices: {self.vendor.price_terms} {_LEFT_OUT}", *notes],
            **rest,
        )


class CloudBackend(RentedBackend):
    vendor: Cloud[Any]

    def open(self, cluster: ClusterRecord, store: Store, owner: Owner) -> Target:
        from gpuflow.infra.targets.cloud.machines import CloudMachines

        return CloudMachines(cluster, store, owner, self.vendor)

    def check(self, path: str, job: Job, config: CloudTarget) -> None:
        with refused_at(path):
            self.vendor.check(config)
        longest = self.vendor.longest_seconds(config)
        if (job.limits.max_duration or 0) > longest:
            raise BadInput(
                f"{path} runs for at most {duration(longest)}. Lower limits.max_duration."
            )
        gpus = []
        for group in config.node_groups():
            with refused_at(path + group.path):
                gpus.append(self._checked_gpus(job, config, group))
        with refused_at(path):
            require_gpus_on_all_or_none(gpus)

    def check_detaching(self, job: Job, config: Any, store: Store, seconds: float) -> None:
        # Machines with an identity get their access through that, once it is made.
        if not store.location.startswith(self.vendor.bindable_stores):
            super().check_detaching(job, config, store, seconds)

    def check_warm(self, config: CloudTarget) -> None:
        if any(group.reservation is True for group in config.node_groups()):
            raise Unsupported("a reservation that the run makes would bill on after idle machines")

    def longest_seconds(self, config: CloudTarget) -> float:
        return self.vendor.longest_seconds(config)

    def gpu_machines(self) -> list[GpuMachine]:
        return self.vendor.gpu_machines()

    def price_places(self, config: CloudTarget) -> list[str]:
        regions = (self.vendor.place(config, zone).get("region") for zone in config.zones)
        return [*config.zones, *filter(None, regions)]

    def hourly_cost(self, config: CloudTarget) -> float | None:
        prices = [node_price(self.vendor, config, group) for group in nodes_of(config).values()]
        return None if None in prices else round(sum(filter(None, prices)), 4)

    def plan(self, job: Job, config: CloudTarget, seconds: float) -> TargetPlan:
        state = self._planned_state(config, seconds)
        state.nodes = dict.fromkeys(nodes_of(config))
        ids = "store", "run"
        resources = resources_for(self.vendor, config, state, ids, "<host key>", state.deadline)
        groups = [self._group_plan(config, group) for group in config.node_groups()]
        notes = [*self._warnings(config)]
        if self.vendor.can_keep_disks(config.model_dump()):
            notes.append(_KEPT_DISKS)
        return self._plan(config, seconds, resources, notes, groups=groups)

    def _checked_gpus(self, job: Job, config: CloudTarget, group: NodeGroup) -> int | None:
        if group.spot and group.reservation:
            raise Unsupported(
                "spot machines cannot use a reservation. Set spot or reservation to false."
            )
        if isinstance(group.reservation, str) and len(config.zones) > 1:
            raise Unsupported("an existing reservation lies in one zone. List only that in zones.")
        if job.limits.max_cost and node_price(self.vendor, config, group) is None:
            raise Unsupported(
                f"limits.max_cost cannot be kept, as the price of {group.machine} is not known. "
                "Set price here, in US dollars an hour for one machine with its GPUs."
            )
        return self.vendor.offer(config, group).gpus

    def _group_plan(self, config: CloudTarget, group: NodeGroup) -> GroupPlan:
        gpus, price = self.vendor.offer(config, group).gpus, node_price(self.vendor, config, group)
        cost = price and round(price * group.nodes, 4)
        return GroupPlan(
            group.name, group.nodes, group.machine, gpus, group.disk_gb, group.spot, cost
        )

    def _warnings(self, config: CloudTarget) -> list[str]:
        groups = config.node_groups()
        unpriced = [g.machine for g in groups if node_price(self.vendor, config, g) is None]
        notes = {
            "Spot machines are counted at the on-demand price, the most that they cost.": any(
                group.spot and not group.price for group in groups
            ),
            f"The price of {', '.join(unpriced)} is not known. Set price to have costs.": unpriced,
            "An existing reservation bills for itself, before and after the run too.": any(
                isinstance(group.reservation, str) for group in groups
            ),
            "allow_from opens SSH to the whole internet.": "0.0.0.0/0" in config.allow_from,
        }
        own = dict.fromkeys(filter(None, (self.vendor.offer(config, g).note for g in groups)))
        return [*(text for text, applies in notes.items() if applies), *own]


@contextmanager
def refused_at(path: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise BadInput(f"{path}: {error}") from None


def require_gpus_on_all_or_none(gpus: Iterable[int | None]) -> None:
    if {0} < set(gpus) - {None}:
        raise Unsupported(
            "some groups have GPUs and some have none. All nodes train, so give every group a "
            "machine with GPUs."
        )


class _LookedUpLater(dict[str, str]):
    def __missing__(self, key: str) -> str:
        return f"<{key}>"
