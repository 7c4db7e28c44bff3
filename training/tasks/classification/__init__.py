"""Implements classification, in which the model picks one of a few classes.

The scores go by scikit-learn's definitions. It is not on the nodes, and its import takes seconds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ...formats.booleans import truth_of
from ..base import Labels, Metrics, Outcome, Task, Totals

if TYPE_CHECKING:
    from ...formats.arrays import Array
    from ..objective import Objective

# Two trainings differ by about so much, however many samples score them.
_LEAST_MARGIN = 0.01
# With enough samples for one of them to count little, no noise excuses a fall of 10 points.
_WIDEST_MARGIN, _ENOUGH_SAMPLES = 0.09, 50


class Classification(Task):
    """The task whose totals are `counts` or a `confusion` matrix, and maybe `ranking` scores."""

    metrics = "accuracy", "precision", "recall", "f1", "auc", "average_precision"
    main_metric, has_classes, sgd_lr = "f1", True, 0.05
    prediction_columns: ClassVar = {"label": "string", "confidence": "double"}

    def objective(self, labels: Labels, device: Any, model: Labels | None = None) -> Objective:
        from .objective import CrossEntropy

        positive = positive_class(labels.classes, labels.counts)
        return CrossEntropy(labels, (model or labels).classes, positive, device)

    def metrics_of(self, totals: Totals) -> dict[str, float]:
        """Return the scores. Macro means go over the classes that occur or are predicted."""
        right, actual, predicted = _counts(totals)
        scores = zip(self.class_scores(totals), predicted, strict=True)
        present = [each for each, guesses in scores if each["samples"] or guesses]
        means = {
            name: sum(each[name] for each in present) / len(present)
            for name in ("precision", "recall", "f1")
        }
        return {"accuracy": sum(right) / sum(actual), **means, **totals.get("ranking", {})}

    def class_scores(self, totals: Totals) -> list[dict[str, Any]]:
        return [
            {
                "precision": right / max(predicted, 1),
                "recall": right / max(actual, 1),
                "f1": 2 * right / max(actual + predicted, 1),
                "samples": actual,
            }
            for right, actual, predicted in zip(*_counts(totals), strict=True)
        ]

    def main_score(self, labels: Array, answers: Array) -> float:
        from .guessing import macro_f1

        return macro_f1(labels.astype(int), answers.astype(int))

    def margins(
        self, own: Metrics, champion: Metrics, noise: float, samples: int
    ) -> dict[str, float]:
        margin = max(noise, _LEAST_MARGIN)
        if samples < _ENOUGH_SAMPLES:
            return {"f1": margin}
        # Mistakes on a common class move the macro average less than they move the accuracy.
        accuracy = {"accuracy": _WIDEST_MARGIN} if own["f1"] < champion["f1"] else {}
        return {"f1": min(margin, _WIDEST_MARGIN), **accuracy}

    def beats_baseline(self, known: Labels, outcome: Outcome) -> tuple[bool, str] | None:
        from .guessing import beats_commonest

        labels, answers = outcome.labels.astype(int), outcome.answers.astype(int)
        if labels.min() == labels.max():
            return None
        auc = outcome.metrics.get("auc") if len(known.classes) == 2 else None
        return beats_commonest(known.classes, labels, answers, auc)


def positive_class(classes: Sequence[str], counts: Sequence[int] | None) -> int | None:
    """Return which of two classes is the one to find: the true one, or else the rarer."""
    if len(classes) != 2:
        return None
    truths = [truth_of(name) for name in classes]
    if set(truths) == {True, False}:
        return truths.index(True)
    return 0 if counts and counts[0] < counts[1] else 1


def _counts(totals: Totals) -> list[list[int]]:
    """Return three lists by class: the samples that were right, all, and those taken for it."""
    if "counts" in totals:
        return list(totals["counts"])
    rows = totals["confusion"]
    diagonal = [row[at] for at, row in enumerate(rows)]
    return [diagonal, [*map(sum, rows)], [*map(sum, zip(*rows, strict=True))]]
