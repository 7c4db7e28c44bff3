"""Augments whole batches on the device that trains, with draws of its own for each sample.

torchvision draws once per call and on the host, so it would take a call per sample.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import torch
from torch import Tensor
from torch.nn import functional

_DEGREES = 15
_JITTER = 0.3
_LUMA = 0.299, 0.587, 0.114
_ERASED_SHARE, _ERASED_AREA, _ERASED_RATIO = 0.25, (0.02, 0.33), 3.3
# For the one that is left to torchvision. Batches are shuffled, so a draw per slice is unbiased.
_TRIVIAL_DRAWS = 8


def augment(x: Tensor, names: Collection[str]) -> Tensor:
    for name, change in _IN_ORDER.items():
        if name in names:
            x = change(x)
    return x


def _trivial(x: Tensor) -> Tensor:
    from torchvision.transforms.v2 import TrivialAugmentWide

    return torch.cat([TrivialAugmentWide()(part) for part in x.chunk(_TRIVIAL_DRAWS)])


def _shift(x: Tensor) -> Tensor:
    reach = max(1, min(x.shape[2:]) // 8)
    shifted = functional.pad(x, [reach] * 4)
    for axis in (2, 3):
        starts = torch.randint(2 * reach + 1, (len(x), 1, 1, 1), device=x.device)
        shape = [*shifted.shape[:axis], x.shape[axis], *shifted.shape[axis + 1 :]]
        shifted = shifted.gather(axis, (starts + _places(x, axis)).expand(shape))
    return shifted


def _flip(x: Tensor, axis: int) -> Tensor:
    return torch.where(_uniform(x, 0, 1) < 0.5, x.flip(axis), x)


def _rotate(x: Tensor) -> Tensor:
    angle = _uniform(x, -math.radians(_DEGREES), math.radians(_DEGREES))[:, 0]
    height, width = x.shape[2:]
    down, across = _places(x, 2) - (height - 1) / 2, _places(x, 3) - (width - 1) / 2
    columns = (angle.cos() * across - angle.sin() * down) * (2 / width)
    rows = (angle.sin() * across + angle.cos() * down) * (2 / height)
    return functional.grid_sample(x.float(), torch.stack([columns, rows], -1), align_corners=False)


def _jitter(x: Tensor) -> Tensor:
    """Vary the brightness, contrast and saturation of images on the 8-bit scale."""

    def blended(x: Tensor, other: Tensor | float) -> Tensor:
        return ((x - other) * _uniform(x, 1 - _JITTER, 1 + _JITTER) + other).clamp_(0, 255)

    def grey(x: Tensor) -> Tensor:
        if x.shape[1] == 1:
            return x
        red, green, blue = x[:, :1], x[:, 1:2], x[:, 2:]
        return (red * _LUMA[0]).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])

    x = blended(x.float(), 0)
    x = blended(x, grey(x).mean((2, 3), keepdim=True))
    return blended(x, grey(x))


def _erase(x: Tensor) -> Tensor:
    area = _uniform(x, *_ERASED_AREA) * (x.shape[2] * x.shape[3])
    ratio = _uniform(x, -math.log(_ERASED_RATIO), math.log(_ERASED_RATIO)).exp()
    erased = _uniform(x, 0, 1) < _ERASED_SHARE
    for axis, squared in ((2, area * ratio), (3, area / ratio)):
        length = squared.sqrt().round().clamp(max=x.shape[axis] - 1)
        offsets = _places(x, axis) - (_uniform(x, 0, 1) * (x.shape[axis] - length + 1)).floor()
        erased = erased & (offsets >= 0) & (offsets < length)
    return x.masked_fill(erased, 0)


def _uniform(x: Tensor, low: float, high: float) -> Tensor:
    return torch.empty((len(x), 1, 1, 1), device=x.device).uniform_(low, high)


def _places(x: Tensor, axis: int) -> Tensor:
    """Return the row or column numbers, shaped to broadcast along that axis."""
    places = torch.arange(x.shape[axis], device=x.device)
    return places[:, None] if axis == 2 else places


_IN_ORDER: dict[str, Callable[[Tensor], Tensor]] = {
    "trivial": _trivial,
    "crop": _shift,
    "flip": lambda x: _flip(x, 3),
    "vflip": lambda x: _flip(x, 2),
    "rotate": _rotate,
    "color": _jitter,
    "erase": _erase,
}
