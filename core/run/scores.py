"""Scores, from the built-in trainer's totals or from a script's metrics.json."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from gpuflow.core.errors import GpuflowError
from gpuflow.core.progress import note
from gpuflow.core.result import ClassScores
from gpuflow.training.formats.scores import Totals, class_scores, metrics_of

# Beyond this a confusion matrix is unreadable as a table, and the commonest mistakes are shown.
MATRIX_CLASSES = 20


def score(totals: Totals, classes: Sequence[str]) -> tuple[dict[str, float], list[ClassScores]]:
    of_classes = zip(classes, class_scores(totals), strict=True) if classes else ()
    return metrics_of(totals), [ClassScores(name=name, **scores) for name, scores in of_classes]


def commonest_mistakes(
    confusion: Sequence[Sequence[int]], classes: Sequence[str], limit: int
) -> list[tuple[str, str, int]]:
    """True class, predicted class and count."""
    mistakes = [
        (classes[true], classes[predicted], count)
        for true, row in enumerate(confusion)
        for predicted, count in enumerate(row)
        if count and true != predicted
    ]
    return sorted(mistakes, key=lambda mistake: -mistake[2])[:limit]


def parse_metrics(data: bytes, where: str) -> dict[str, float]:
    """The numbers in a JSON object. Those in inner objects get dotted names."""
    try:
        document = json.loads(data, parse_int=float)
    except (ValueError, RecursionError) as error:
        raise GpuflowError(f"{where} is not valid JSON: {error}") from None
    values = dotted(document) if isinstance(document, dict) else ()
    metrics = {name: value for name, value in values if isinstance(value, float)}
    if not metrics:
        raise GpuflowError(f'{where} should hold names and numbers, such as {{"accuracy": 0.9}}')
    for name, value in metrics.items():
        if not math.isfinite(value):
            note(f"Warning: {where} has {value} for {name}, which counts as not reported")
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def dotted(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in document.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
