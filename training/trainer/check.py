"""Proves that every GPU computes and that all ranks can talk. Started by torchrun."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

from ..formats.events import Journal
from ..formats.spec import SPEC
from .all_reduce import process_group

_MATRIX_SIDE = 1024
_MESSAGE_BYTES = {"cpu": 2 << 20, "cuda": 64 << 20}
_ROUNDS = 3


def main(attempt: Path) -> None:
    spec = json.loads((attempt / SPEC).read_text())
    with process_group(spec["device"], spec["backend"]) as device:
        if device.type == "cuda":
            _check_product(device)
        speed = all_reduce_speed(device)
    if os.environ["LOCAL_RANK"] == "0":
        Journal(attempt).write("bandwidth", bytes_per_second=speed)


def check_gpus() -> list[str]:
    """Multiply matrices on each GPU, and return the GPUs' names."""
    # Unlike is_available(), this raises the driver's own reason.
    torch.cuda.init()
    indices = range(torch.cuda.device_count())
    for index in indices:
        _check_product(torch.device("cuda", index))
    return [torch.cuda.get_device_name(index) for index in indices]


def _check_product(device: torch.device) -> None:
    left, right = torch.randn(2, _MATRIX_SIDE, _MATRIX_SIDE)
    if not torch.allclose((left.to(device) @ right.to(device)).cpu(), left @ right, atol=0.5):
        raise RuntimeError(f"GPU {device.index} gave a wrong matrix product")


def all_reduce_speed(device: torch.device) -> float:
    ranks = dist.get_world_size()
    message = torch.empty(_MESSAGE_BYTES[device.type] // 4, device=device)
    best = 0.0
    for _ in range(_ROUNDS):
        message.fill_(dist.get_rank() + 1)
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(message)
        if not bool((message == ranks * (ranks + 1) // 2).all()):
            raise RuntimeError("An all-reduce across the nodes gave a wrong sum")
        best = max(best, message.nbytes / (time.perf_counter() - start))
    return best
