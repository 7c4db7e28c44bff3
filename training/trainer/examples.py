"""Describes a held-out sample for the report, as a picture or as a row's values."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..formats.shards import Dataset
from .batches import Feeder
from .preprocess import ImageLoader

_PICTURE_SIDE = 96
_SHOWN_COLUMNS = 8


def describe_sample(feeder: Feeder, dataset: Dataset, row: int) -> dict[str, Any]:
    sample, samples = feeder.ids[row], feeder.samples
    ids = np.array([sample])
    if samples.are_files:
        small = ImageLoader({"shape": [3, _PICTURE_SIDE, _PICTURE_SIDE]})
        return {"sample": samples.name_of(sample), **_picture(small(samples.files(ids)[0][0]))}
    x = samples.arrays(ids)[0][0]
    if x.ndim == 3:
        return _picture(torch.from_numpy(x))
    columns = dataset.features.get("columns") or [{"name": f"[{at}]"} for at in range(len(x))]
    cells = [_cell(column, value) for column, value in zip(columns, x.tolist(), strict=True)]
    shown = [each for each in cells if each]
    more = ", ..." if len(shown) > _SHOWN_COLUMNS else ""
    return {"sample": ", ".join(shown[:_SHOWN_COLUMNS]) + more}


def _cell(column: dict[str, Any], value: float) -> str | None:
    if np.isnan(value) or column.get("date_part", "days") != "days":
        return None
    if "categories" in column:
        return f"{column['name']} {column['categories'][int(value)] if value >= 0 else '(new)'}"
    shown = np.datetime64(int(value // 1), "D") if "date_part" in column else f"{value:.6g}"
    return f"{column['name']} {shown}"


def _picture(x: Tensor) -> dict[str, Any]:
    """Return bare pixels, since a node that trains on arrays may lack Pillow."""
    pixels = (x if len(x) == 3 else x[:1]).float()
    if x.dtype != torch.uint8:
        pixels = 255 * (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-30)
    if (shrink := _PICTURE_SIDE / max(x.shape[1:])) < 1:
        size = [max(1, round(side * shrink)) for side in x.shape[1:]]
        pixels = functional.adaptive_avg_pool2d(pixels, (size[0], size[1]))
    rows = pixels.expand(3, -1, -1).permute(1, 2, 0).byte().numpy()
    return {"size": rows.shape[1::-1], "pixels": base64.b64encode(rows.tobytes()).decode()}
