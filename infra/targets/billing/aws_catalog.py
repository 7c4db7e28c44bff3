"""Lists EC2's GPU machines and images, and what they cost."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpuflow.core.job.clouds import AUTO_IMAGE, AwsTarget, NodeGroup
from gpuflow.infra.targets.base import GpuMachine, Unsupported
from gpuflow.infra.targets.billing.catalog import HOURS_A_MONTH, Offer, built_in_gpus


class _Type(NamedTuple):
    gpu: str
    gpus: int
    price: float | None
    efa_cards: int


def _g_family(family: str, gpu: str, prices: tuple[float, ...]) -> dict[str, _Type]:
    sizes = (1, 1), (2, 1), (4, 1), (8, 1), (12, 4), (16, 1), (24, 4), (48, 8)
    return {
        f"{family}.{size if size > 1 else ''}xlarge": _Type(gpu, gpus, price, int(size >= 8))
        for (size, gpus), price in zip(sizes, prices, strict=False)
    }


PRICE_TERMS = "on demand in us-east-1, as of July 2026."
_G7_SIZES = {"2xlarge": (1, 0), "4xlarge": (1, 0), "8xlarge": (1, 1), "12xlarge": (2, 1)}
_TYPES = {
    **_g_family("g4dn", "t4", (0.526, 0.752, 1.204, 2.176, 3.912, 4.352)),
    **_g_family("g5", "a10g", (1.006, 1.212, 1.624, 2.448, 5.672, 4.096, 8.144, 16.288)),
    **_g_family("g6", "l4", (0.805, 0.978, 1.323, 2.014, 4.602, 3.397, 6.675, 13.35)),
    **_g_family("g6e", "l40s", (1.861, 2.242, 3.004, 4.529, 10.493, 7.577)),
    "g6e.24xlarge": _Type("l40s", 4, 15.066, 2),
    "g6e.48xlarge": _Type("l40s", 8, 30.131, 4),
    "p4d.24xlarge": _Type("a100", 8, 21.96, 4),
    "p4de.24xlarge": _Type("a100", 8, 27.45, 4),
    "p5.48xlarge": _Type("h100", 8, 55.04, 32),
    "p5en.48xlarge": _Type("h200", 8, 63.30, 16),
    "p6-b200.48xlarge": _Type("b200", 8, 113.93, 8),
    # With no price at hand, a job that has a max_cost has to give one.
    **{
        f"{family}.{size}": _Type(gpu, gpus, None, cards)
        for family, gpu, sizes in (
            ("g4dn", "t4", {"metal": (8, 1)}),
            ("gr6", "l4", {"4xlarge": (1, 0), "8xlarge": (1, 1)}),
            ("g7", "rtx-pro-4500", _G7_SIZES | {"24xlarge": (4, 1), "48xlarge": (8, 2)}),
            ("g7e", "rtx-pro-6000", _G7_SIZES | {"24xlarge": (4, 2), "48xlarge": (8, 4)}),
            ("p5", "h100", {"4xlarge": (1, 1)}),
            ("p5e", "h200", {"48xlarge": (8, 32)}),
            ("p6-b300", "b300", {"48xlarge": (8, 16)}),
        )
        for size, (gpus, cards) in sizes.items()
    },
}
FIRST_EFA_CARD = {"p6-b300.48xlarge": 1}
_WITH_PART_OF_A_GPU = re.compile(r"gr?6f\..+")
_CPU_PRICES = {"c6i.large": 0.085, "c6i.xlarge": 0.17, "c6i.2xlarge": 0.34, "c6i.4xlarge": 0.68}
_WITHOUT_GPUS = re.compile(r"[cimrt]\d[\w-]*\..+")
# Most families with disks of their own have a d after their generation.
_WITH_INSTANCE_STORE = re.compile(
    r"(\w+\d[a-z]*d\w*|[cmr]g?d-fleet|i[\dms]\w*|gr?[5-9][ef]?|p[4-9][\w-]*)\..+"
)
_RETIRED = re.compile(r"(g2|g3s?|p2|p3|p3dn)\..+")
_DISK_GB_MONTH, _DISK_MBPS_MONTH, _FREE_MBPS = 0.08, 0.04, 125
_ADDRESS_HOUR = 0.005
_WITH_DRIVER = "ubuntu-24.04-nvidia"
# The public SSM parameters that name each system's current image.
IMAGES = {
    "ubuntu-24.04": "/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id",  # noqa: E501
    "ubuntu-22.04": "/aws/service/canonical/ubuntu/server/22.04/stable/current/amd64/hvm/ebs-gp2/ami-id",  # noqa: E501
    "debian-12": "/aws/service/debian/release/12/latest/amd64",
    _WITH_DRIVER: "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id",  # noqa: E501
}
# That image's own software takes so much, and its snapshot needs a volume of some size.
_IMAGE_GB, _SMALLEST_GB = 60, 100
_MOST_TAGS = 45


def check(target: AwsTarget) -> None:
    for key, value in target.tags.items():
        if key.lower().startswith("aws:") or not 0 < len(key) <= 128 or len(value) > 256:
            raise Unsupported(
                f"tags: AWS refuses {key}. A key has up to 128 characters and does not begin with "
                "aws:, and a value has up to 256."
            )
    if len(target.tags) > _MOST_TAGS:
        raise Unsupported(f"tags: beside gpuflow's own, AWS has room for {_MOST_TAGS}")
    if wrong := [each for each in target.network.subnet if not each.startswith("subnet-")]:
        raise Unsupported(f"network.subnet should be an id such as subnet-0a1b2c, not {wrong[0]}")
    if target.efa and target.node_count == 1:
        raise Unsupported("efa is for traffic between nodes. Add nodes, or remove efa.")


def offer(target: AwsTarget, group: NodeGroup) -> Offer:
    if _RETIRED.fullmatch(group.machine):
        raise Unsupported(f"{group.machine} is retired. Choose a g4dn, g5, g6 or p4d machine.")
    if _WITH_PART_OF_A_GPU.fullmatch(group.machine) and image_of(group) in IMAGES:
        raise Unsupported(
            f"{group.machine} has part of a GPU, which takes NVIDIA's GRID driver. Set image to "
            "one that has that, or choose a g6."
        )
    if image_of(group) not in IMAGES and not group.image.startswith(("ami-", "/")):
        raise Unsupported(
            f"image should be one of {', '.join(IMAGES)}, an AMI's id, or the path of an SSM "
            f"parameter that holds one, not {group.image}"
        )
    if isinstance(group.reservation, str) and not group.reservation.startswith("cr-"):
        raise Unsupported(
            f"reservation should be true or an id such as cr-0a1b2c, not {group.reservation}"
        )
    known, gpus = _TYPES.get(group.machine), group.gpus
    if known or _WITHOUT_GPUS.fullmatch(group.machine):
        remedy = "choose a machine that has them, as EC2 attaches none"
        gpus = built_in_gpus(group, known[:2] if known else None, remedy)
    if target.efa and (gpus == 0 or (known and not known.efa_cards)):
        raise Unsupported(
            f"efa needs GPUs and a machine that has it, unlike {group.machine}. Choose a g4dn, g5, "
            "g6 or g6e of 8xlarge or more, or a p4d or p5, or remove efa."
        )
    disk = volume_gb(group) * _DISK_GB_MONTH + (target.disk_mbps - _FREE_MBPS) * _DISK_MBPS_MONTH
    return Offer(
        gpus,
        known.price if known else _CPU_PRICES.get(group.machine),
        disk / HOURS_A_MONTH + _ADDRESS_HOUR * (not target.network.private),
        fabric="EFA" if efa_cards(target, group) else None,
        needs_fabric=bool(target.efa),
        has_scratch=target.instance_store,
        fabric_env={"NCCL_NET_PLUGIN": "ofi"} if efa_cards(target, group) else {},
        image=image_of(group),
        disk_gb=volume_gb(group),
    )


def gpu_machines() -> list[GpuMachine]:
    return [GpuMachine(name, *each[:3], PRICE_TERMS) for name, each in _TYPES.items()]


def image_of(group: NodeGroup) -> str:
    if group.image != AUTO_IMAGE:
        return group.image
    return _WITH_DRIVER if group.machine in _TYPES and group.gpus != 0 else "ubuntu-24.04"


def volume_gb(group: NodeGroup) -> int:
    """Return the root volume's size: `disk_gb`, plus what an image with a driver takes."""
    has_driver = image_of(group) == _WITH_DRIVER
    return max(group.disk_gb + _IMAGE_GB, _SMALLEST_GB) if has_driver else group.disk_gb


def efa_cards(target: AwsTarget, group: NodeGroup) -> int:
    """Return a node's number of EFA cards. By default, several nodes use EFA if all can have it."""

    def cards(each: NodeGroup) -> int:
        known = _TYPES.get(each.machine)
        return known.efa_cards if known and each.gpus != 0 else 0

    if target.efa is None:
        can_all = all(map(cards, target.node_groups()))
        return cards(group) if target.node_count > 1 and can_all else 0
    return (cards(group) or 1) if target.efa else 0


def has_placement_group(target: AwsTarget) -> bool:
    """Return whether to use a placement group. By default only EFA does, as it risks capacity."""
    groups = target.node_groups()
    # An existing reservation lies outside a group that is made later.
    is_reserved = any(isinstance(group.reservation, str) for group in groups)
    by_default = bool(efa_cards(target, groups[0])) and not is_reserved
    return by_default if target.placement_group is None else target.placement_group


def gpus_of(machine: str) -> int | None:
    known = _TYPES.get(machine)
    return known.gpus if known else 0 if _WITHOUT_GPUS.fullmatch(machine) else None


def has_instance_store(machine: str) -> bool:
    return _WITH_INSTANCE_STORE.fullmatch(machine) is not None


def region_of(zone: str) -> str:
    return zone[:-1]
