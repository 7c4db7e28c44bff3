"""How a model's tensors lie in memory, and how that memory is kept."""

from __future__ import annotations

import ctypes
import platform
from typing import Any

import torch
from torch import Tensor, nn

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_NEVER = -1


def place(model: nn.Module, architecture: dict[str, Any], device: torch.device) -> nn.Module:
    """Convolutions are faster with channels last, but a user's model may not expect that."""
    model.to(device)
    if ":" not in architecture["name"]:
        model.to(memory_format=torch.channels_last)
    return model


def has_channels_last(model: nn.Module) -> bool:
    kernels = (each for each in model.parameters() if each.ndim == 4)
    return any(is_dense(each) and not each.is_contiguous() for each in kernels)


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def keep_freed_memory() -> None:
    """glibc gives each large tensor back to the kernel, which must then clear its pages anew."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, _NEVER)
