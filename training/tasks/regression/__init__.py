"""Implements regression, in which the model predicts a number."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar

from ..base import Labels, Metrics, Outcome, Task, Totals

if TYPE_CHECKING:
    from ...formats.arrays import Array
    from ..objective import Objective

# Two trainings differ by about this share of the error, however many samples score them.
_LEAST_MARGIN = 0.01


class Regression(Task):
    metrics, errors, main_metric = ("mae", "rmse", "r2"), ("mae", "rmse"), "rmse"
    has_classes = False
    # A squared error has no bound on its gradient, and shows the last steps' noise in full.
    train_defaults: ClassVar = {"lr_schedule": "cosine", "clip_norm": 1}
    sgd_lr = 0.02
    prediction_columns: ClassVar = {"label": "double"}

    def objective(self, labels: Labels, device: Any, model: Labels | None = None) -> Objective:
        from .objective import SquaredError

        return SquaredError(**(model or labels).preprocessing["target"])

    def metrics_of(self, totals: Totals) -> dict[str, float]:
        count, absolute, squared, spread = totals["errors"]
        r2 = 1 - squared / spread if spread else float(not squared)
        return {"mae": absolute / count, "rmse": (squared / count) ** 0.5, "r2": r2}

    def main_score(self, labels: Array, answers: Array) -> float:
        return math.sqrt(((labels - answers) ** 2).mean())

    def margins(
        self, own: Metrics, champion: Metrics, noise: float, samples: int
    ) -> dict[str, float]:
        return {"rmse": max(noise, _LEAST_MARGIN * champion["rmse"])}

    def excuses_fall(self, recorded: Metrics, today: Metrics) -> bool:
        # Errors grow with the spread of the labels.
        return today["r2"] > recorded["r2"] / 2

    def beats_baseline(self, known: Labels, outcome: Outcome) -> tuple[bool, str] | None:
        from ..noise import STANDARD_ERRORS, standard_error

        labels, answers = outcome.labels, outcome.answers
        if labels.min() == labels.max():
            return None
        mean = known.preprocessing["target"]["mean"]
        means = 0 * labels + mean
        trivial, own = self.main_score(labels, means), self.main_score(labels, answers)
        noise = STANDARD_ERRORS * standard_error(self.main_score, labels, answers, means)
        # Among very few samples nothing is beyond noise, so half of the variance is always enough.
        bar = max(trivial - noise, trivial / math.sqrt(2))
        if own < bar:
            return (
                True,
                f"always saying the mean: its rmse is {own:.4g}, and that has {trivial:.4g}",
            )
        return False, (
            f"always saying the mean, {mean:.4g}: its rmse is {own:.4g}, and has to be under "
            f"{bar:.4g}"
        )
