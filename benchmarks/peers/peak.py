"""Measures a contender's memory."""

from pathlib import Path

import torch


def peak_bytes():
    """The most that this process has held: on the GPU if it has used one, and else on the host."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    # Not getrusage, whose peak is inherited from the parent.
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))
