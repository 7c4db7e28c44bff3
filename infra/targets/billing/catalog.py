"""Provides the types and checks that the vendors' catalogs of machines and prices share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gpuflow.core.job.clouds import NodeGroup
from gpuflow.infra.remote.node import Fabric
from gpuflow.infra.targets.base import Unsupported

HOURS_A_MONTH = 730


def built_in_gpus(group: NodeGroup, own: tuple[str, int] | None, remedy: str) -> int:
    """Return the GPUs to use of a machine whose GPUs are fixed. Refuse a job that names others."""
    model, gpus = own or (None, 0)
    has = f"{gpus} x {model}" if gpus else "no GPU"
    wrong_model = group.gpu is not None and short_name(group.gpu) != short_name(model or "")
    if wrong_model or group.gpus not in (None, 0, gpus):
        asked = f"{group.gpus or gpus or 1} x {group.gpu or model or 'a GPU'}"
        raise Unsupported(
            f"{group.machine} has {has}, and cannot take {asked}. Remove gpu and gpus, or {remedy}."
        )
    return gpus if group.gpus is None else group.gpus


def short_name(gpu: str) -> str:
    return gpu.lower().replace("_", "-").removeprefix("nvidia-").removeprefix("tesla-")


@dataclass(frozen=True)
class Offer:
    """A node of a group, as the catalog knows it."""

    # None for a machine that it does not know.
    gpus: int | None
    # US dollars an hour: for the machine with its GPUs, and for its disk and address.
    machine_price: float | None
    other_prices: float
    fabric: Fabric | None = None
    needs_fabric: bool = False
    has_scratch: bool = False
    # What NCCL has to be told of its fabric.
    fabric_env: Mapping[str, str] = field(default_factory=dict)
    # These are for `plan`. The disk is as it is requested.
    note: str | None = None
    image: str | None = None
    disk_gb: int | None = None


def require_gpus_on_all_or_none(gpus: Iterable[int | None]) -> None:
    if {0} < set(gpus) - {None}:
        raise Unsupported(
            "some groups have GPUs and some have none. All nodes train, so give every group a "
            "machine with GPUs."
        )
