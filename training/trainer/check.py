"""Proves that every GPU computes and that all ranks can talk, and measures how fast."""

from __future__ import annotations

import itertools
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..formats.events import Journal
from ..formats.spec import SPEC
from .all_reduce import process_group

_MATRIX_SIDE = 1024
_MESSAGE_BYTES = {"cpu": 2 << 20, "cuda": 64 << 20}
_LINK_BYTES = 4 << 20
_ROUNDS = 3
_TIMED_SIDE, _PRODUCTS, _TIMED_SECONDS = 4096, 10, 0.3


def main(attempt: Path) -> None:
    spec = json.loads((attempt / SPEC).read_text())
    is_first = os.environ["LOCAL_RANK"] == "0"
    with process_group(spec["device"], spec["backend"]) as device:
        flops = triton = None
        if device.type == "cuda":
            _check_product(device)
            flops = _product_speed(device)
            triton = triton_problem(device) if is_first and spec["compiles"] else None
        speed = all_reduce_speed(device, _MESSAGE_BYTES[device.type])
        ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, (is_first, flops))
        link = _link_speed([rank for rank, (first, _) in enumerate(ranks) if first])
        own = ranks[dist.get_rank() :][: int(os.environ["LOCAL_WORLD_SIZE"])]
        dist.barrier()
    if is_first:
        Journal(attempt).write(
            "measured",
            flops=[flops for _, flops in own if flops],
            all_reduce=speed if len(ranks) > 1 else None,
            link=link,
            triton=triton,
        )


def check_gpus() -> list[str]:
    """Multiply matrices on each GPU, and return the GPUs' names."""
    # Unlike is_available(), this raises the driver's own reason.
    torch.cuda.init()
    indices = range(torch.cuda.device_count())
    for index in indices:
        _check_product(torch.device("cuda", index))
    return [torch.cuda.get_device_name(index) for index in indices]


def triton_problem(device: torch.device) -> str:
    """Build and run a Triton kernel. Return the error, or "" if it works."""
    try:
        from .triton_check import run_kernel

        run_kernel(device)
    except Exception as error:
        return f"{type(error).__name__}: {error}"[-500:]
    return ""


def _check_product(device: torch.device) -> None:
    left, right = torch.randn(2, _MATRIX_SIDE, _MATRIX_SIDE)
    if not torch.allclose((left.to(device) @ right.to(device)).cpu(), left @ right, atol=0.5):
        raise RuntimeError(f"GPU {device.index} gave a wrong matrix product")


def _product_speed(device: torch.device) -> float:
    """Measure matrix multiplication in operations per second, in fp16, which every GPU has."""
    left, right = torch.randn(2, _TIMED_SIDE, _TIMED_SIDE, device=device, dtype=torch.float16)
    best, deadline = 0.0, time.monotonic() + _TIMED_SECONDS
    # The first product sets cuBLAS up, and an idle GPU takes a moment to raise its clock.
    for number in itertools.count():
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_PRODUCTS):
            torch.mm(left, right)
        torch.cuda.synchronize()
        best = max(best, _PRODUCTS * 2 * _TIMED_SIDE**3 / (time.perf_counter() - start))
        if number and time.monotonic() > deadline:
            break
    return best


def _link_speed(firsts: list[int]) -> float | None:
    """Measure this node's TCP speed to the better of two neighbours.

    `firsts` has each node's first rank. One slow node slows an all-reduce for all. But only it is
    slow to both of its neighbours.
    """
    if len(firsts) < 3:
        return None
    ring = list(zip(firsts, [*firsts[1:], firsts[0]], strict=True))
    # Pairs that share no node measure at the same time.
    groups = [(pair, dist.new_group(pair, backend="gloo")) for pair in ring[::2] + ring[1::2]]
    own = (group for pair, group in groups if dist.get_rank() in pair)
    cpu = torch.device("cpu")
    return max((all_reduce_speed(cpu, _LINK_BYTES, group) for group in own), default=None)


def all_reduce_speed(device: torch.device, size: int, group: Any = None) -> float:
    ranks = dist.get_world_size(group)
    message = torch.empty(size // 4, device=device)
    best = 0.0
    for _ in range(_ROUNDS):
        message.fill_(dist.get_rank(group) + 1)
        dist.barrier(group)
        start = time.perf_counter()
        dist.all_reduce(message, group=group)
        # Reading one value waits for a GPU.
        message[0].item()
        best = max(best, message.nbytes / (time.perf_counter() - start))
        if not bool((message == ranks * (ranks + 1) // 2).all()):
            raise RuntimeError("An all-reduce across the nodes gave a wrong sum")
    return best
