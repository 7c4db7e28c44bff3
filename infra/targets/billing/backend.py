"""Provides the checks and the parts of a plan that are the same for every vendor that bills."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from gpuflow.core import clock
from gpuflow.core.job.clouds import RentedTarget
from gpuflow.core.job.schema import Job
from gpuflow.core.run.budget import seconds_left
from gpuflow.core.units import duration
from gpuflow.infra.pulumi.install import providers_of
from gpuflow.infra.pulumi.resources import Resource, shown
from gpuflow.infra.targets.base import Backend, TargetPlan
from gpuflow.infra.targets.billing.accounts import require_sdk
from gpuflow.infra.targets.billing.preflight import Preflight
from gpuflow.infra.targets.billing.vendor import Vendor, ZoneState
from gpuflow.infra.targets.checks import CheckResult

_LEFT_OUT = "Left out: traffic, the store, taxes, discounts and other regions' prices."


class RentedBackend(Backend):
    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor

    def check_installed(self) -> None:
        require_sdk(self.vendor)

    def check_access(
        self, job: Job, config: RentedTarget, is_thorough: bool
    ) -> Iterator[CheckResult]:
        seconds = seconds_left(job, self.hourly_cost(config))[0]
        providers = providers_of(each["type"] for each in self.plan(job, config, 0).resources)
        return Preflight(self.vendor, config, is_thorough).results(providers, seconds)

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


def planned_state(config: RentedTarget, seconds: float) -> ZoneState:
    """Return a state for `plan`, with placeholders for what a run looks up or draws."""
    where = {"number": 1, "place": {}, "zone": config.zones_to_try[0], "known": {}}
    state = ZoneState(**where, deadline=int(clock.now() + seconds), login_public="<login key>")
    state.known = _LookedUpLater()
    return state


class _LookedUpLater(dict[str, str]):
    def __missing__(self, key: str) -> str:
        return f"<{key}>"
