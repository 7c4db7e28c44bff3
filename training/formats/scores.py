"""Scores, from the totals that the trainer's ranks have added up.

They go by scikit-learn's definitions. It is not on the nodes, and its import takes seconds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .booleans import truth_of

METRICS_OF_TASK = {
    "classification": ("accuracy", "precision", "recall", "f1", "auc", "average_precision"),
    "regression": ("mae", "rmse", "r2"),
}
LOWER_IS_BETTER = ("loss", "mae", "rmse")
# A confusion matrix grows with the square of the classes. With more, none is kept.
MOST_CONFUSION_CLASSES = 5000

# The gate estimates a score's noise from the answers for so many held-out samples at most.
MOST_ANSWERS = 20_000

# For regression `errors`. Else `counts` or `confusion`, and maybe the scores of the `ranking`.
Totals = dict[str, Any]


def metrics_of(totals: Totals) -> dict[str, float]:
    """Macro means go over the classes that occur or are predicted."""
    if errors := totals.get("errors"):
        count, absolute, squared, spread = errors
        r2 = 1 - squared / spread if spread else float(not squared)
        return {"mae": absolute / count, "rmse": (squared / count) ** 0.5, "r2": r2}
    right, actual, predicted = _counts(totals)
    scores = zip(class_scores(totals), predicted, strict=True)
    present = [each for each, guesses in scores if each["samples"] or guesses]
    means = {
        name: sum(each[name] for each in present) / len(present)
        for name in ("precision", "recall", "f1")
    }
    return {"accuracy": sum(right) / sum(actual), **means, **totals.get("ranking", {})}


def positive_class(classes: Sequence[str], counts: Sequence[int] | None) -> int:
    """Return which of two classes is the one to find: the true one, or else the rarer."""
    truths = [truth_of(name) for name in classes]
    if set(truths) == {True, False}:
        return truths.index(True)
    return 0 if counts and counts[0] < counts[1] else 1


def class_scores(totals: Totals) -> list[dict[str, Any]]:
    """0/0 counts as 0."""
    return [
        {
            "precision": right / max(predicted, 1),
            "recall": right / max(actual, 1),
            "f1": 2 * right / max(actual + predicted, 1),
            "samples": actual,
        }
        for right, actual, predicted in zip(*_counts(totals), strict=True)
    ]


def _counts(totals: Totals) -> list[list[int]]:
    """For each class: its samples that were right, all its samples, and all taken for it."""
    if "counts" in totals:
        return list(totals["counts"])
    rows = totals["confusion"]
    diagonal = [row[at] for at, row in enumerate(rows)]
    return [diagonal, [*map(sum, rows)], [*map(sum, zip(*rows, strict=True))]]
