"""Refuses a target that no zone could supply, with no credentials and no network."""

from __future__ import annotations

from gpuflow.core.errors import BadInput
from gpuflow.core.job.clouds import CloudTarget, NodeGroup, RentedTarget
from gpuflow.core.job.schema import Job, runs_own_program
from gpuflow.core.run.budget import SHORTEST_RENTAL_SECONDS, seconds_left
from gpuflow.core.units import duration
from gpuflow.infra.targets.cloud.contract import Offer, Unsupported
from gpuflow.infra.targets.cloud.request import hourly_cost, node_price
from gpuflow.infra.targets.registry import cloud_of, platform_of


def check_targets(job: Job) -> None:
    """Refuse what no zone could give, and limits that could not be kept."""
    for path, target in rented_targets(job).items():
        try:
            if isinstance(target, CloudTarget):
                cloud_of(target.kind).check(target)
                gpus = {_offer(path, job, target, each).gpus for each in target.node_groups()}
            else:
                gpus = set(_checked_replicas(job, target).values())
        except Unsupported as error:
            raise BadInput(f"{path}: {error}") from None
        if {0} < gpus - {None}:
            raise BadInput(
                f"{path}: some groups have GPUs and some have none. All nodes train, so give "
                "every group a machine with GPUs."
            )
        seconds, limit = seconds_left(job, hourly_cost(target))
        if seconds <= SHORTEST_RENTAL_SECONDS:
            raise BadInput(
                f"limits.{limit} leaves {duration(seconds)} for {path}, which is too short for "
                "a machine to boot in. Raise it."
            )


def rented_targets(job: Job) -> dict[str, RentedTarget]:
    return {path: each for path, each in job.targets().items() if isinstance(each, RentedTarget)}


def _checked_replicas(job: Job, target: RentedTarget) -> dict[str, int]:
    platform = platform_of(target.kind)
    platform.check(job, target)
    if job.data.on_nodes and not runs_own_program(job):
        raise Unsupported("here the built-in trainer needs data.source, in place of data.on_nodes")
    if job.limits.max_cost and hourly_cost(target) is None:
        raise Unsupported(
            "limits.max_cost cannot be kept, as the price is not known. Set price here, in US "
            "dollars an hour for one machine with the platform's fee."
        )
    return platform.replicas(target)


def _offer(path: str, job: Job, target: CloudTarget, group: NodeGroup) -> Offer:
    try:
        if group.spot and group.reservation:
            raise Unsupported(
                "spot machines cannot use a reservation. Set spot or reservation to false."
            )
        if isinstance(group.reservation, str) and len(target.zones) > 1:
            raise Unsupported("an existing reservation lies in one zone. List only that in zones.")
        offer = cloud_of(target.kind).offer(target, group)
        if job.limits.max_cost and node_price(target, group) is None:
            raise Unsupported(
                f"limits.max_cost cannot be kept, as the price of {group.machine} is not known. "
                "Set price here, in US dollars an hour for one machine with its GPUs."
            )
    except Unsupported as error:
        raise BadInput(f"{path}{group.path}: {error}") from None
    return offer
