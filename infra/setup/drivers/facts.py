"""Reads what a node says about its system, its GPUs and its driver."""

from __future__ import annotations

from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any

from gpuflow.infra.remote.commands import parse_facts, run_checked, script
from gpuflow.infra.remote.node import Node

_FACTS_SECONDS = 300


class GpuGeneration(IntEnum):
    """The groups of GPU that need different drivers, by their lowest PCI device id."""

    KEPLER_OR_OLDER = 0
    MAXWELL_TO_VOLTA = 0x1340
    TURING_TO_HOPPER = 0x1E00
    BLACKWELL_OR_NEWER = 0x2900

    @classmethod
    def of(cls, device_id: int) -> GpuGeneration:
        return max(generation for generation in cls if generation <= device_id)


@dataclass(frozen=True)
class Facts:
    system: str
    version: str
    kernel: str
    newest_kernel: str = ""
    # For the running kernel.
    headers: bool = False
    module: bool = False
    # PCI device ids.
    gpus: tuple[int, ...] = ()
    nvswitch: bool = False
    nouveau: bool = False
    nouveau_blocked: bool = False
    secure_boot: bool = False
    # The version of the driver's libraries on disk, and whether any NVIDIA module is running.
    installed: str = ""
    loaded: bool = False
    open_module: bool = False
    smi_exit: int = 127
    # The driver's version, or else the error.
    smi_output: str = ""
    fabric_manager: str = ""
    fabric_manager_active: bool = False
    # Asked only of eight GPUs or more. If so, their fabric is up: a cloud may run it from outside.
    cuda_starts: bool = False

    @property
    def generations(self) -> set[GpuGeneration]:
        return {GpuGeneration.of(device_id) for device_id in self.gpus}

    @property
    def driver(self) -> str:
        """Return the driver version that works now, else the one on disk, if any."""
        return self.smi_output if self.smi_exit == 0 else self.installed


def branch_of(version: str) -> int:
    major = version.partition(".")[0]
    return int(major) if major.isdigit() else 0


async def read_facts(node: Node) -> Facts:
    stdin = script("driver_facts.sh")
    printed = await run_checked(node, ["sh", "-s"], "probing", stdin=stdin, timeout=_FACTS_SECONDS)
    texts = parse_facts(printed)
    values: dict[str, Any] = {
        field.name: True if field.default is False else texts[field.name]
        for field in fields(Facts)
        if field.name in texts
    }
    gpus = tuple(int(device_id, 16) for device_id in texts["gpus"].split())
    return Facts(**{**values, "gpus": gpus, "smi_exit": int(texts["smi_exit"])})
