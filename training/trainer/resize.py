"""Crops and resizes images of different sizes together, as two matrix products.

It is torchvision's antialiased bilinear resize. That takes kernels of its own for each image, and
beside a training step each of them has to wait its turn.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .preprocess import Box

# Tensor cores want sizes that are multiples of this.
_ALIGNMENT = 8


def fit_all(images: Sequence[Tensor], boxes: Sequence[Box | None], size: int) -> Tensor:
    """Resize each image's box, or its central square. Channels go from first to last."""
    plans, offset = [], 0
    for image, box in zip(images, boxes, strict=True):
        _, height, width = image.shape
        part = box or {"top": 0, "left": 0, "height": height, "width": width}
        shorter = min(height, width)
        resized = (size, size) if box else (size * height // shorter, size * width // shorter)
        corner = offset + part["top"] * width + part["left"]
        plans.append((corner, height * width, width, part["height"], part["width"], *resized))
        offset += image.numel()
    device, count = images[0].device, len(images)
    # A CPU is slow with 16 bits. They resolve an eighth of a pixel's smallest step.
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    rows, columns = (_aligned(max(plan[at] for plan in plans)) for at in (3, 4))
    shrink = max(plan[at] / plan[at + 2] for plan in plans for at in (3, 4))
    table = torch.tensor(plans).T.contiguous().to(device)[..., None, None]
    corners, planes, widths, heights = table[:4]

    # Each part is padded with whatever follows it in memory, which gets no weight.
    flat = torch.cat([*(each.reshape(-1) for each in images), images[0].new_zeros(columns)])
    lines = torch.arange(rows, device=device)[:, None].minimum(heights - 1)
    starts = corners + lines * widths + torch.arange(3, device=device) * planes
    parts = flat.unfold(0, columns, 1)[starts].to(dtype)

    taps, weights = _filters(table[3:5], table[5:7], size, shrink)
    down, across = (
        parts.new_zeros(count, size, length).scatter_add_(2, taps[axis], weights[axis].to(dtype))
        for axis, length in enumerate((rows, columns))
    )
    low = down @ parts.view(count, rows, 3 * columns)
    fitted = low.view(count, 3 * size, columns) @ across.mT
    return fitted.round_().view(count, size, 3, size).mT.to(torch.uint8)


def _filters(lengths: Tensor, resized: Tensor, size: int, shrink: float) -> tuple[Tensor, Tensor]:
    """Return, by axis, image and output pixel, the input pixels to blend and their weights."""
    scale, device = lengths / resized, lengths.device
    reach = scale.clamp(min=1)
    outputs = torch.arange(size, device=device)[:, None] + ((resized - size) / 2).round()
    centres = (outputs + 0.5) * scale - 0.5
    taps = (centres - reach).ceil() + torch.arange(math.ceil(2 * max(shrink, 1)) + 1, device=device)
    inside = taps.clamp(min=0).minimum(lengths - 1)
    weights = (1 - (taps - centres).abs() / reach).clamp(min=0) * (taps == inside)
    return inside.long(), weights / weights.sum(-1, keepdim=True)


def _aligned(length: int) -> int:
    return math.ceil(length / _ALIGNMENT) * _ALIGNMENT
