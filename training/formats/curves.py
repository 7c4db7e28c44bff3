"""Keeps a curve, which is one metric's values by step, small."""

from __future__ import annotations

from itertools import groupby
from statistics import mean

Curve = list[tuple[int, float]]
MOST_CURVES = 50
MOST_POINTS = 600


def continued(curve: Curve, points: Curve) -> Curve:
    """Add points to a curve. They replace the steps that a resume has taken again."""
    return thinned([*(point for point in curve if point[0] < points[0][0]), *points])


def thinned(points: Curve) -> Curve:
    """Shorten a long curve by averaging neighbours. The last point stays as it is."""
    if len(points) <= MOST_POINTS:
        return points
    # A power of two, so that the stretches of a later thinning hold whole earlier ones.
    width = 1 << (2 * (points[-1][0] - points[0][0]) // MOST_POINTS).bit_length()
    stretches = groupby(points[:-1], lambda point: point[0] // width)
    groups = (list(group) for _, group in stretches)
    return [*((group[-1][0], mean(value for _, value in group)) for group in groups), points[-1]]
