"""Computes the loss and the answers of a regression."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base import Totals
from ..objective import Answers, Objective, from_all_ranks, summed

_SHOWN_POINTS = 500


class SquaredError(Objective):
    """The model's one output is the label in standard deviations from its mean."""

    def __init__(self, mean: float, std: float) -> None:
        self.classes, self._mean, self._std = [], mean, std

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        wanted = ((y - self._mean) / self._std).float()
        return (outputs[:, 0].float() - wanted).square().sum() / 2

    def answers(self, outputs: Tensor, samples: int) -> tuple[Tensor, Tensor]:
        return outputs[:, 0].double() * self._std + self._mean, outputs[:, :0]

    def totals(self, answers: Answers, in_full: bool = False) -> Totals:
        y, errors = answers.labels, answers.values - answers.labels
        own = y.new_tensor(len(y)), y.sum(), errors.abs().sum(), errors.square().sum()
        count, total, absolute, squared = summed(torch.stack(own)).tolist()
        spread = summed((y - total / count).square().sum()).item()
        return {"errors": [count, absolute, squared, spread]}

    def examples(
        self, answers: Answers, describe: Callable[[int], dict[str, Any]]
    ) -> dict[str, Any]:
        # Shards are shuffled, so the first samples stand for all.
        points = torch.stack([answers.labels, answers.values], 1)[:_SHOWN_POINTS]
        finite = points[points.isfinite().all(1)].tolist()
        return {"scatter": from_all_ranks(finite)[:_SHOWN_POINTS]}

    def predictions(self, outputs: Tensor) -> list[dict[str, Any]]:
        values, _ = self.answers(outputs, len(outputs))
        return [{"label": value, "confidence": None} for value in values.tolist()]
