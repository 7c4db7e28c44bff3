"""Lists Compute Engine's GPU machines and images, and what they cost."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from gpuflow.core.job.clouds import AUTO_IMAGE, GcpTarget, NodeGroup, RentedTarget
from gpuflow.infra.targets.base import GpuMachine, Unsupported
from gpuflow.infra.targets.billing.catalog import HOURS_A_MONTH, Offer, built_in_gpus, short_name
from gpuflow.training.formats.files import digest_of

PRICE_TERMS = "on demand in us-central1 or europe-west4, as of July 2026."
_PRICES = {
    **{"g2-standard-4": 0.71, "g2-standard-8": 0.90, "g2-standard-12": 1.00},
    **{"g2-standard-16": 1.15, "g2-standard-24": 2.00, "g2-standard-32": 1.73},
    **{"g2-standard-48": 4.00, "g2-standard-96": 8.00},
    **{"a2-highgpu-1g": 3.75, "a2-highgpu-2g": 7.35, "a2-highgpu-4g": 14.69},
    **{"a2-highgpu-8g": 29.98, "a2-ultragpu-1g": 5.07, "a2-ultragpu-2g": 10.14},
    **{"a2-ultragpu-4g": 20.28, "a2-ultragpu-8g": 40.55, "a3-highgpu-8g": 112.54},
    **{"e2-standard-2": 0.067, "e2-standard-4": 0.134, "e2-standard-8": 0.268},
    **{f"n1-standard-{cores}": 0.0475 * cores for cores in (1, 2, 4, 8, 16, 32, 64, 96)},
}
_UNPRICED = (
    *(f"a3-highgpu-{gpus}g" for gpus in (1, 2, 4)),
    *(f"g4-standard-{cores}" for cores in (48, 96, 192, 384)),
    *("a2-megagpu-16g", "a3-megagpu-8g", "a3-ultragpu-8g", "a4-highgpu-8g"),
)
_DISK_GB_MONTH = 0.10
_ADDRESS_HOUR = 0.005

# Each with its price, and the most cores that a machine may have with each number of them.
_ATTACHABLE = {
    "nvidia-tesla-t4": (0.35, {1: 48, 2: 48, 4: 96}),
    "nvidia-tesla-p4": (0.60, {1: 24, 2: 48, 4: 96}),
    "nvidia-tesla-v100": (2.48, {1: 12, 2: 24, 4: 48, 8: 96}),
}
_BUILT_IN = {
    "a2-highgpu": "nvidia-tesla-a100",
    "a2-megagpu": "nvidia-tesla-a100",
    "a2-ultragpu": "nvidia-a100-80gb",
    "a3-highgpu": "nvidia-h100-80gb",
    "a3-edgegpu": "nvidia-h100-80gb",
    "a3-megagpu": "nvidia-h100-mega-80gb",
    "a3-ultragpu": "nvidia-h200-141gb",
    "a4-highgpu": "nvidia-b200",
    "g2-standard": "nvidia-l4",
    "g4-standard": "nvidia-rtx-pro-6000",
}
_GPUS_BY_CORES = {
    "g2-standard": {4: 1, 8: 1, 12: 1, 16: 1, 24: 2, 32: 1, 48: 4, 96: 8},
    "g4-standard": {48: 1, 96: 2, 192: 4, 384: 8},
}
_WITHOUT_GPUS = re.compile(r"[cemnt]\d\w*-.+")
_ON_HYPERDISK = re.compile(r"([acgn]4\w*|a3-ultragpu)-.+")
_UNRESERVABLE = re.compile(r"a4-.+|a3-ultragpu-.+|a3-highgpu-[124]g")
_IMAGES = {
    "ubuntu-24.04": ("ubuntu-os-cloud", "ubuntu-2404-lts-amd64"),
    "ubuntu-22.04": ("ubuntu-os-cloud", "ubuntu-2204-lts"),
    "ubuntu-24.04-nvidia": (
        "ubuntu-os-accelerator-images",
        "ubuntu-accelerator-2404-amd64-with-nvidia-580",
    ),
    "debian-12": ("debian-cloud", "debian-12"),
    "rocky-9": ("rocky-linux-cloud", "rocky-linux-9"),
}
_MOST_LABELS = 60
_FLEX_SECONDS = 7 * 86400


def check(target: RentedTarget) -> None:
    for key, value in target.tags.items():
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}=[a-z0-9_-]{0,63}", f"{key}={value}"):
            raise Unsupported(
                f"tags: GCP refuses {key}: {value!r}. Use up to 63 lower-case letters, digits, "
                "dashes and underscores, and begin a key with a letter."
            )
    if len(target.tags) > _MOST_LABELS:
        raise Unsupported(f"tags: beside gpuflow's own, GCP has room for {_MOST_LABELS}")


def offer(target: GcpTarget, group: NodeGroup) -> Offer:
    image = image_of(group).rpartition("/")[2]
    if group.reservation is True and _UNRESERVABLE.fullmatch(group.machine):
        raise Unsupported(
            f"GCP makes no reservation of {group.machine} on demand. Name one that you have, or "
            "set reservation to false."
        )
    if _UNRESERVABLE.fullmatch(group.machine) and not (
        group.reservation or group.spot or target.flex_start
    ):
        raise Unsupported(
            f"GCP does not sell {group.machine} on demand. Set spot or flex_start, or name a "
            "reservation that you have."
        )
    gpus, price = gpus_and_price(group)
    if target.flex_start and (group.spot or group.reservation or gpus == 0):
        raise Unsupported("flex_start is for machines with GPUs, and excludes spot and reservation")
    disk = group.disk_gb * _DISK_GB_MONTH / HOURS_A_MONTH
    note = (
        f"{group.machine} nodes talk over plain TCP, on one network interface. gpuflow does not "
        "set up the further ones that GPUDirect needs."
    )
    is_slowed = target.node_count > 1 and group.machine.startswith(("a3-", "a4-"))
    other_prices = disk + _ADDRESS_HOUR * (not target.network.private)
    return Offer(gpus, price, other_prices, note=note if is_slowed else None, image=image)


def gpu_machines() -> list[GpuMachine]:
    machines = [
        GpuMachine(name, short_name(own[0]), own[1], _PRICES.get(name), PRICE_TERMS)
        for name in (*_PRICES, *_UNPRICED)
        if (own := own_gpus(name))
    ]
    for model, (price, most_cores) in _ATTACHABLE.items():
        # With fewer than four cores each, the GPUs would wait for their data.
        for gpus, cores in ((g, c) for g in most_cores for c in (4 * g, 8 * g)):
            total = round(_PRICES[name := f"n1-standard-{cores}"] + price * gpus, 4)
            machines.append(GpuMachine(name, short_name(model), gpus, total, PRICE_TERMS, True))
    return machines


def longest_seconds(target: GcpTarget) -> float:
    return _FLEX_SECONDS if target.flex_start else math.inf


def needs_gvnic(group: NodeGroup) -> bool:
    return group.machine.startswith(("a3-", "a4-", "g4-"))


def is_only_bound(group: NodeGroup) -> bool:
    """Return whether this machine type only has reservations that instances are bound to."""
    return group.machine.startswith(("a4-", "a3-ultragpu-"))


def gpus_and_price(group: NodeGroup) -> tuple[int | None, float | None]:
    price = _PRICES.get(group.machine)
    if attached := attached_gpus(group):
        return attached[1], price and price + _ATTACHABLE[attached[0]][0] * attached[1]
    if (own := own_gpus(group.machine)) or _WITHOUT_GPUS.fullmatch(group.machine):
        remedy = "choose a G2, G4, A2, A3 or A4 machine that has them; only N1 takes attached ones"
        return built_in_gpus(group, own, remedy), price
    return group.gpus, price


def own_gpus(machine: str) -> tuple[str, int] | None:
    match = re.fullmatch(r"(\w+-\w+)-(\d+)(g?)", machine)
    if not match or match[1] not in _BUILT_IN:
        return None
    gpus = int(match[2]) if match[3] else _GPUS_BY_CORES.get(match[1], {}).get(int(match[2]))
    return (_BUILT_IN[match[1]], gpus) if gpus else None


def attached_gpus(group: NodeGroup) -> tuple[str, int] | None:
    match = re.fullmatch(r"(?:n1-\w+?|custom)-(\d+)(?:-.+)?", group.machine)
    if not match or group.gpus == 0 or not (group.gpu or group.gpus):
        return None
    by_short_name = {short_name(name): name for name in _ATTACHABLE}
    if (model := by_short_name.get(short_name(group.gpu or ""))) is None:
        raise Unsupported(
            f"{group.machine} cannot take {group.gpu or 'GPUs of no named model'}. Set gpu to one "
            f"of {', '.join(_ATTACHABLE)}, or choose a G2, G4, A2, A3 or A4 machine."
        )
    gpus, most_cores = group.gpus or 1, _ATTACHABLE[model][1]
    fitting = [str(number) for number, cores in most_cores.items() if int(match[1]) <= cores]
    if str(gpus) not in fitting:
        raise Unsupported(
            f"{group.machine} cannot take {gpus} x {model}. Set gpus to {' or '.join(fitting)}."
        )
    return model, gpus


def image_of(group: NodeGroup) -> str:
    if group.image == AUTO_IMAGE:
        # Older GPUs need the proprietary module, which the driver stage installs.
        model = (attached_gpus(group) or own_gpus(group.machine) or (None,))[0]
        fits = model not in (None, "nvidia-tesla-p4", "nvidia-tesla-v100") and group.gpus != 0
        return image_of(replace(group, image="ubuntu-24.04-nvidia" if fits else "ubuntu-24.04"))
    if group.image in _IMAGES:
        return "projects/{}/global/images/family/{}".format(*_IMAGES[group.image])
    if "/" not in group.image:
        raise Unsupported(
            f"image should be one of {', '.join(_IMAGES)}, or a path such as "
            f"projects/PROJECT/global/images/NAME, not {group.image}"
        )
    return group.image


def disk_type(group: NodeGroup) -> str:
    return "hyperdisk-balanced" if _ON_HYPERDISK.fullmatch(group.machine) else "pd-balanced"


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]


def bucket_name(project: str, zone: str) -> str:
    """Return the name of a project's staging bucket in a zone's region."""
    # An id that begins with its domain may be too long, and has signs that no name may have.
    return f"gpuflow-{digest_of(project) if ':' in project else project}-{region_of(zone)}"
