"""Scores, from the built-in trainer's totals or from a script's metrics.json."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from gpuflow.core.errors import GpuflowError
from gpuflow.core.progress import note
from gpuflow.core.result import ClassScores
from gpuflow.core.units import listed
from gpuflow.training.tasks.base import Task, Totals

# Beyond this a confusion matrix is unreadable as a table, and the commonest mistakes are shown.
MATRIX_CLASSES = 20


def score(
    task: Task, totals: Totals, classes: Sequence[str]
) -> tuple[dict[str, float], list[ClassScores]]:
    by_class = zip(classes, task.class_scores(totals), strict=True)
    return task.metrics_of(totals), [ClassScores(name=name, **own) for name, own in by_class]


def commonest_mistakes(
    confusion: Sequence[Sequence[int]], classes: Sequence[str], limit: int
) -> list[tuple[str, str, int]]:
    """Return the commonest mistakes, each as the true class, the predicted class and a count."""
    mistakes = [
        (classes[true], classes[predicted], count)
        for true, row in enumerate(confusion)
        for predicted, count in enumerate(row)
        if count and true != predicted
    ]
    return sorted(mistakes, key=lambda mistake: -mistake[2])[:limit]


def parse_metrics(data: bytes, where: str) -> dict[str, float]:
    """Return the numbers in a JSON object, or in a list of them. NaN and infinity are among them.

    Those in inner objects get dotted names.
    """
    try:
        document = json.loads(data, parse_int=float)
    except (ValueError, RecursionError) as error:
        raise GpuflowError(f"{where} is not valid JSON: {error}") from None
    objects = document if isinstance(document, list) else [document]
    pairs = [pair for each in objects if isinstance(each, dict) for pair in dotted(each)]
    numbers = {name: _number(value) for name, value in pairs}
    if len(numbers) < len(pairs):
        note(f"{where} has several values for a name, of which the last is taken")
    metrics = {name: value for name, value in numbers.items() if value is not None}
    if not metrics:
        raise GpuflowError(f'{where} should hold names and numbers, such as {{"accuracy": 0.9}}')
    if others := [name for name in numbers if name not in metrics]:
        note(f"{where} has no number for {listed(others)}, so that is no score")
    return metrics


def _number(value: Any) -> float | None:
    """Read a number that may be written as text, as a percentage, or as a list of one."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str):
        text = value.strip().removeprefix("tensor(").removesuffix(")")
        with suppress(ValueError):
            return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    return value if isinstance(value, float) else None


def dotted(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in document.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
