"""Lists OCI's GPU shapes and images, and what they cost."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from gpuflow.core.job.clouds import AUTO_IMAGE, NodeGroup, OciTarget
from gpuflow.infra.targets.base import GpuMachine, Unsupported
from gpuflow.infra.targets.billing.catalog import HOURS_A_MONTH, Offer, built_in_gpus
from gpuflow.training.formats.files import digest_of


class _Shape(NamedTuple):
    gpu: str
    gpus: int
    price: float | None
    has_rdma: bool = False


PRICE_TERMS = "on demand in eu-amsterdam-1, from a list with no date."
_SHAPES = {
    "VM.GPU.A10.1": _Shape("a10", 1, 2.00),
    "VM.GPU.A10.2": _Shape("a10", 2, 4.00),
    "BM.GPU.A10.4": _Shape("a10", 4, 8.00),
    "VM.GPU2.1": _Shape("p100", 1, None),
    "VM.GPU3.1": _Shape("v100", 1, 2.95),
    "VM.GPU3.2": _Shape("v100", 2, 5.90),
    "VM.GPU3.4": _Shape("v100", 4, 11.80),
    "BM.GPU3.8": _Shape("v100", 8, 23.60),
    "BM.GPU4.8": _Shape("a100", 8, 24.40, True),
    "BM.GPU.A100-v2.8": _Shape("a100", 8, 32.00, True),
    "BM.GPU.B4.8": _Shape("a100", 8, None, True),
    "BM.GPU.L40S.4": _Shape("l40s", 4, None, True),
    "BM.GPU.H100.8": _Shape("h100", 8, 80.00, True),
    "BM.GPU.H200.8": _Shape("h200", 8, None, True),
    "BM.GPU.B200.8": _Shape("b200", 8, None, True),
    "BM.GPU.B300.8": _Shape("b300", 8, None, True),
}
# The mlx5 devices of each shape's RDMA network. Its others carry ordinary traffic.
_RDMA_DEVICES = {
    "BM.GPU4.8": (0, 1, 2, 3, *range(6, 18)),
    **dict.fromkeys(("BM.GPU.B4.8", "BM.GPU.A100-v2.8"), (*range(1, 13), *range(14, 18))),
    "BM.GPU.H100.8": (0, 1, *range(3, 11), *range(12, 18)),
    **dict.fromkeys(("BM.GPU.H200.8", "BM.GPU.B200.8"), (0, 3, 4, 5, 6, 9, 10, 11)),
    "BM.GPU.B300.8": (0, 1, *range(7, 15), *range(16, 22)),
}
# As Oracle sets them for its RoCE network.
_ROCE = {"NCCL_IB_TC": "41", "NCCL_IB_SL": "0", "NCCL_IB_GID_INDEX": "3", "NCCL_IB_TIMEOUT": "22"}
_DISK_GB_MONTH = 0.0425
_SMALLEST_DISK_GB = 50
IMAGES = {
    # Only Oracle Linux comes with a driver, and jobs that name no image may depend on Ubuntu.
    AUTO_IMAGE: ("Canonical Ubuntu", "24.04"),
    "ubuntu-24.04": ("Canonical Ubuntu", "24.04"),
    "ubuntu-22.04": ("Canonical Ubuntu", "22.04"),
    "oracle-linux-9": ("Oracle Linux", "9"),
    "oracle-linux-8": ("Oracle Linux", "8"),
}
# OCI allows ten free-form tags, of which four are ours.
_MOST_TAGS = 6


def check(target: OciTarget) -> None:
    for key, value in target.tags.items():
        if not re.fullmatch(r"[^.\s]{1,100}", key) or len(value) > 256:
            raise Unsupported(
                f"tags: OCI refuses {key}. A key has up to 100 characters, with no dot or space, "
                "and a value has up to 256. Namespace.Key goes in defined_tags."
            )
    if len(target.tags) > _MOST_TAGS:
        raise Unsupported(f"tags: beside gpuflow's own, OCI has room for {_MOST_TAGS}")
    subnets = target.network.subnet
    if len(subnets) > 1 or not all(each.startswith("ocid1.subnet.") for each in subnets):
        raise Unsupported("network.subnet should be the OCID of one regional subnet")
    if target.rdma and target.node_count == 1:
        raise Unsupported("rdma is for traffic between nodes. Add nodes, or remove rdma.")
    if target.rdma == "cluster_network" and (target.groups or target.min_nodes):
        raise Unsupported(
            "a cluster network has one pool, of a fixed size. Remove groups and min_nodes, or set "
            "rdma to compute_cluster."
        )


def offer(target: OciTarget, group: NodeGroup) -> Offer:
    known, gpus = _SHAPES.get(group.machine), group.gpus
    is_metal = group.machine.startswith("BM.")
    if known or ".GPU" not in group.machine:
        remedy = "choose a shape that has them, as OCI attaches none"
        gpus = built_in_gpus(group, known[:2] if known else None, remedy)
    with_rdma = ", ".join(name for name, shape in _SHAPES.items() if shape.has_rdma)
    refusals = {
        f"RDMA needs the GPUs of a bare-metal shape that has it, unlike {group.machine}. Remove "
        f"rdma, or choose one of {with_rdma}.": (
            target.rdma and (not is_metal or gpus == 0 or (known and not known.has_rdma))
        ),
        "bare metal is never preemptible. Set spot to false, or choose a VM shape.": (
            group.spot and is_metal
        ),
        "gpuflow uses no reservations on OCI. Remove reservation.": group.reservation,
        f"{group.machine} has no fixed size. Choose a GPU shape.": group.machine.endswith(".Flex"),
        f"disk_gb should be at least {_SMALLEST_DISK_GB} on OCI": group.disk_gb < _SMALLEST_DISK_GB,
        f"image should be one of {', '.join(IMAGES)}, or an image's OCID, not {group.image}": (
            group.image not in IMAGES and not group.image.startswith("ocid1.image.")
        ),
    }
    if reasons := [reason for reason, applies in refusals.items() if applies]:
        raise Unsupported(reasons[0])
    disk = group.disk_gb * _DISK_GB_MONTH / HOURS_A_MONTH
    price = known.price if known else None
    image = " ".join(IMAGES.get(group.image, [group.image]))
    if not target.rdma:
        return Offer(gpus, price, disk, image=image)
    settings = _nccl_settings(group.machine)
    return Offer(gpus, price, disk, "RDMA", True, fabric_env=settings, image=image)


def gpu_machines() -> list[GpuMachine]:
    return [GpuMachine(name, *each[:3], PRICE_TERMS) for name, each in _SHAPES.items()]


def bucket_name(compartment: str) -> str:
    """Return the name of a compartment's staging bucket. Each region has names of its own."""
    return f"gpuflow-{digest_of(compartment)}"


def gpus_by_limit(target: OciTarget) -> Counter[str]:
    """Count the GPUs by service limit: gpu3-count for VM.GPU3.1, gpu-a10-count for VM.GPU.A10.1."""
    needed = Counter[str]()
    for group in target.node_groups():
        if named := re.fullmatch(r"[BV]M\.(GPU.*)\.(\d+)", group.machine):
            needed[f"{named[1].lower().replace('.', '-')}-count"] += group.nodes * int(named[2])
    return needed


def _nccl_settings(shape: str) -> dict[str, str]:
    settings = dict(_ROCE)
    if devices := _RDMA_DEVICES.get(shape):
        settings["NCCL_IB_HCA"] = "=" + ",".join(f"mlx5_{number}" for number in devices)
    if shape in _SHAPES and _SHAPES[shape].gpu == "a100":
        settings["NCCL_IB_QPS_PER_CONNECTION"] = "4"
    return settings
