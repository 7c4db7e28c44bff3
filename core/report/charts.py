"""Computes the geometry of the report's charts. The template draws them."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpuflow.core.run.history import GPU_CURVES, History
from gpuflow.core.units import duration
from gpuflow.training.formats.curves import Curve

_TICKS = 4
# Values that span more than this are easier to read on a logarithmic scale.
_LOG_RATIO = 20
_LARGEST = 1e100
_COLOURS = "#2563eb", "#d97706", "#15803d", "#dc2626", "#7c3aed", "#0891b2", "#db2777", "#57534e"
_MAP_PIXELS = 500
# JPEG would smear one of this size, which is shown enlarged.
_SMALL_PICTURE = 48
_RIGHT, _WRONG = (37, 99, 235), (220, 38, 38)


@dataclass(frozen=True)
class Plot:
    """Places are percentages of the plot's width, and of its height from the top."""

    title: str
    x_label: str
    # Each with its colour.
    lines: list[tuple[str, list[tuple[float, float]]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_logarithmic: bool


@dataclass(frozen=True)
class Lane:
    stage: str
    total: str
    # Start and width, as percentages, and whether that try succeeded.
    bars: list[tuple[float, float, bool]]


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def plot(name: str, curves: Sequence[Curve]) -> Plot:
    """Draw a line for each curve that has points. A curve's position decides its colour."""
    steps, values = zip(*(point for curve in curves for point in curve), strict=True)
    # Beyond these, the arithmetic below would overflow.
    low, high, last = _bounded(min(values)), _bounded(max(values)), max(*steps, 1)
    is_logarithmic = low > 0 and high / low > _LOG_RATIO and name not in GPU_CURVES
    if is_logarithmic:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        marks = [10.0**power for power in powers[:: math.ceil(len(powers) / 8)]]
        bottom, top = float(powers[0]), float(powers[-1])
    else:
        marks = (
            _round_marks(low, high)
            if high - low > abs(high) * 1e-6
            else _round_marks(min(low, 0), max(high, 0) or 1)
        )
        bottom, top = marks[0], marks[-1]

    def height(value: float) -> float:
        scaled = math.log10(_bounded(value)) if is_logarithmic else _bounded(value)
        return round(100 * (top - scaled) / (top - bottom), 2)

    lines = [[(round(100 * step / last, 2), height(value)) for step, value in c] for c in curves]
    return Plot(
        name,
        "second" if name in GPU_CURVES else "step",
        [(colour(number), line) for number, line in enumerate(lines) if line],
        [(100 * m / last, f"{m:,.0f}") for m in _round_marks(0, last) if m <= last and m == int(m)],
        [(height(mark), f"{mark:g}") for mark in marks],
        is_logarithmic,
    )


def _bounded(value: float) -> float:
    return math.copysign(min(abs(value), _LARGEST), value) if abs(value) > 1 / _LARGEST else 0


def time_line(history: History) -> tuple[list[Lane], list[float], str]:
    """Return a lane for each stage, the positions of the recoveries, and the total duration."""
    if not (spans := history.spans):
        return [], [], ""
    start = min(span.began_at for span in spans)
    length = max(max(span.ended_at for span in spans) - start, 1e-3)

    def place(moment: float) -> float:
        return round(100 * (moment - start) / length, 2)

    lanes = []
    for stage in dict.fromkeys(span.stage for span in spans):
        own = [span for span in spans if span.stage == stage]
        bars = [
            (place(s.began_at), place(s.ended_at) - place(s.began_at), s.succeeded) for s in own
        ]
        lanes.append(Lane(stage, duration(sum(s.ended_at - s.began_at for s in own)), bars))
    return lanes, [place(each.at) for each in history.recoveries], duration(length)


def confusion_map(confusion: Sequence[Sequence[int]]) -> str:
    """Draw a cell for each pair of classes, shaded by its share of the true class."""
    import numpy as np
    from PIL import Image

    counts = np.array(confusion, float)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    right, wrong = np.diag(np.diag(shares)), shares - np.diag(np.diag(shares))
    # A browser that shrank the picture would drop lone cells, so a block shows its maximum.
    edges = np.arange(0, len(counts), math.ceil(len(counts) / _MAP_PIXELS))
    right, wrong = (
        np.maximum.reduceat(np.maximum.reduceat(each, edges, 0), edges, 1)
        for each in (right, wrong)
    )
    tint = np.where((right >= wrong)[..., None], _RIGHT, _WRONG)
    strength = np.sqrt(np.maximum(right, wrong))[..., None]
    return _url(Image.fromarray((255 - strength * (255 - tint)).astype(np.uint8)), "png")


def picture_url(size: Sequence[int], pixels: str) -> str:
    """Return a data URL for an image that is given as rows of RGB in base64."""
    from PIL import Image

    image = Image.frombytes("RGB", (size[0], size[1]), base64.b64decode(pixels))
    return _url(image, "png" if max(size) <= _SMALL_PICTURE else "jpeg")


def _url(image: Any, kind: str) -> str:
    image.save(buffer := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def scatter(points: Sequence[tuple[float, float]]) -> Plot:
    """Plot predictions against labels on one scale, so that right ones lie on the diagonal."""
    values = [_bounded(value) for point in points for value in point]
    low, high = min(values), max(values)
    marks = _round_marks(low, high if high > low else low + (abs(low) or 1))

    def place(value: float) -> float:
        return round(100 * (_bounded(value) - marks[0]) / (marks[-1] - marks[0]), 2)

    dots = [(place(label), 100 - place(value)) for label, value in points]
    ticks = [(place(mark), f"{mark:.10g}") for mark in marks]
    upwards = [(100 - at, text) for at, text in ticks]
    return Plot("Predictions", "label", [(colour(0), dots)], ticks, upwards, False)


def _round_marks(lowest: float, highest: float) -> list[float]:
    """Return axis ticks that enclose both values, 1, 2 or 5 times a power of ten apart."""
    span = highest - lowest
    unit = 10.0 ** math.floor(math.log10(span / _TICKS))
    step = next(unit * each for each in (1, 2, 5, 10) if unit * each * (_TICKS + 1) >= span)
    return [n * step for n in range(math.floor(lowest / step), math.ceil(highest / step) + 1)]
