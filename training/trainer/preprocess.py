"""Turns stored samples into a model's input, as the model folder's `preprocessing` describes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..formats.spec import column_width
from .augmentation import augment

# Marks for the inputs from a table that stand for no category.
_NUMBER, _MISSING_FLAG = -2, -3

# The top, left, height and width of a crop.
Box = dict[str, int]


class BatchPreprocessor:
    """Works on whole batches, on the device that trains."""

    def __init__(
        self, spec: dict[str, Any], device: torch.device, augmentations: Sequence[str] = ()
    ) -> None:
        self._spec, self._augmentations = spec, augmentations

        def constant(values: Sequence[float]) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        if spec["kind"] == "table":
            columns = spec["columns"]
            self._mean = constant([column.get("mean", 0) for column in columns])
            self._std = constant([column.get("std", 1) for column in columns])
            self._is_constant = constant(["constant" in each for each in columns]).bool()
            self._constants = constant([_constant_of(column) for column in columns])
            sources, matches = _table_layout(columns)
            self._sources, self._matches = constant(sources).long(), constant(matches)
        else:
            per_channel = (-1, *[1] * (len(spec["shape"]) - 1))
            self._mean = constant(spec["mean"]).view(per_channel) * spec["scale"]
            self._std = constant(spec["std"]).view(per_channel) * spec["scale"]
            # What never varied in training has weights that were never trained.
            self._std[spec.get("constant", [])] = torch.inf

    def __call__(self, x: Tensor) -> Tensor:
        if self._spec["kind"] == "table":
            return self._encode_table(x)
        if self._augmentations:
            x = augment(x, self._augmentations)
        size = tuple(self._spec["shape"][1:])
        if size and x.shape[2:] != size:
            x = functional.interpolate(x.float(), size, mode="bilinear", antialias=True)
        # Broadcasting also repeats a grey channel for a model that takes three.
        return (x.float() - self._mean).div_(self._std)

    def _encode_table(self, x: Tensor) -> Tensor:
        if "taken" in self._spec:
            # A model that was trained on other columns than these rows have.
            x = x[:, self._spec["taken"]]
        x = torch.where(self._is_constant, self._constants, x)
        values = ((x - self._mean) / self._std)[:, self._sources]
        number, flag = self._matches == _NUMBER, self._matches == _MISSING_FLAG
        # ONNX Runtime has no `where` for booleans.
        indicators = torch.where(flag, values.isnan().float(), (values == self._matches).float())
        return torch.where(number, values.nan_to_num(0), indicators)


class ImageLoader:
    """Turns one image file into a uint8 tensor of the model's size."""

    def __init__(self, spec: dict[str, Any], augmentations: Sequence[str] = ()) -> None:
        from torchvision.transforms import v2

        size, crops = spec["shape"][1], "crop" in augmentations
        self.size: int = size
        # timm's models say how an image is to be fitted to them.
        self._fit: dict[str, Any] = spec.get("fit", {})
        # A random crop enlarges a part, so it wants more pixels to start from.
        self._decode_at = 2 * size if crops else int(size / self._fit.get("crop_pct", 1))
        self._crop = v2.RandomResizedCrop(size, scale=(0.35, 1)) if crops else None
        if self._crop:
            steps = [v2.PILToTensor(), self._crop]
        elif self._fit:
            from timm.data.transforms_factory import create_transform

            as_bytes = create_transform(size, use_prefetcher=True, **self._fit)
            steps = [as_bytes, torch.as_tensor]
        else:
            steps = [v2.PILToTensor(), v2.Resize(size), v2.CenterCrop(size)]
        extra = [v2.TrivialAugmentWide()] if "trivial" in augmentations else []
        self._transform: Callable[[Any], Tensor] = v2.Compose([*steps, *extra])

    def __call__(self, content: bytes) -> Tensor:
        from ..formats.images import decode_image

        return self._transform(decode_image(content, self._decode_at))

    def draw_box(self, image: Any) -> Box | None:
        """Choose the crop from the image's size alone. None stands for the central square."""
        if self._crop:
            return dict(self._crop.make_params([image]))
        if not self._fit:
            return None
        whole = image.height, image.width
        sides = whole if self._fit["crop_mode"] == "squash" else [min(whole)] * 2
        height, width = (max(1, round(side * self._fit["crop_pct"])) for side in sides)
        top, left = (image.height - height) // 2, (image.width - width) // 2
        return {"top": top, "left": left, "height": height, "width": width}


def _constant_of(column: dict[str, Any]) -> float:
    """Return the one value that the column had in training, as a shard would store it."""
    if "categories" in column:
        return 0
    return torch.nan if column.get("constant") is None else float(column["constant"])


def _table_layout(columns: list[dict[str, Any]]) -> tuple[list[int], list[int]]:
    """Return for each model input its column, and the category, number or flag that it is."""
    sources: list[int] = []
    matches: list[int] = []
    for index, column in enumerate(columns):
        width = column_width(column)
        sources += [index] * width
        matches += range(width) if "categories" in column else [_NUMBER, _MISSING_FLAG][:width]
    return sources, matches
