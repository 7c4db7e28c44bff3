"""Sets up the process group and sums over it, by shared memory for CPU ranks on one machine."""

from __future__ import annotations

import ctypes
import mmap
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

_SLOT_BYTES = 4 << 20
# Each rank reads every other's part, which for many ranks costs more than gloo's ring.
_MOST_RANKS = 8
_CLOSE_ON_EXEC = 1


class AllReduce:
    """A collective: all ranks must create it together, and call it in the same order."""

    def __init__(self, device: torch.device) -> None:
        may_share = device.type == "cpu" and 1 < dist.get_world_size() <= _MOST_RANKS
        self._slots, self._turn = _shared_slots() if may_share else None, 0

    def __call__(self, flat: Tensor) -> None:
        if self._slots is None:
            dist.all_reduce(flat)
            return
        for part in flat.split(_SLOT_BYTES // flat.itemsize):
            # Two sets in turn: whoever has passed the next barrier has finished with this one.
            self._turn ^= 1
            slots = self._slots[self._turn].view(flat.dtype)[:, : len(part)]
            slots[dist.get_rank()] = part
            dist.barrier()
            torch.add(slots[0], slots[1], out=part)
            for slot in slots[2:]:
                part += slot


def _shared_slots() -> Tensor | None:
    """Map memory that all ranks share, or return None. It is anonymous, so a crash leaves none."""
    shape = 2, dist.get_world_size(), _SLOT_BYTES
    size, name, offer = shape[0] * shape[1] * shape[2], uuid.uuid4().hex, ""
    # Not os.memfd_create, which conda's Python lacks.
    if dist.get_rank() == 0 and hasattr(libc := ctypes.CDLL(None), "memfd_create"):
        with suppress(OSError):
            descriptor = libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
            os.posix_fallocate(descriptor, 0, size)
            offer = f"/proc/{os.getpid()}/fd/{descriptor}"
    agreed = [name, offer]
    dist.broadcast_object_list(agreed, src=0)
    memory, path = None, Path(agreed[1])
    with suppress(OSError):
        # On another machine that path is absent, or leads to something else.
        if agreed[0] in str(path.readlink()):
            with path.open("r+b") as file:
                memory = mmap.mmap(file.fileno(), size)
    lacking = torch.tensor(int(memory is None))
    dist.all_reduce(lacking)
    return None if lacking else torch.frombuffer(memory, dtype=torch.uint8).view(shape)


@contextmanager
def process_group(device_type: str, backend: str) -> Iterator[torch.device]:
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    yield device
    # Not on failure: it could wait for peers, and would fail them before the cause is printed.
    dist.destroy_process_group()
