"""Computes the loss and the answers of a classifier."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...formats.booleans import positions_in
from ..base import Labels, Totals
from ..objective import Answers, Objective, from_all_ranks, summed
from .ranking import MOST_PROBABILITIES, ranking_scores

# A confusion matrix grows with the square of the classes. With more, none is kept.
_MOST_CONFUSION_CLASSES = 5000
_SHOWN_MISTAKES = 12


class CrossEntropy(Objective):
    """An answer's details are its probability, and then each class's log-probability if kept."""

    def __init__(
        self, labels: Labels, learnt: list[str], positive: int | None, device: torch.device
    ) -> None:
        """Set up scoring. `learnt` has each output's class, and `positive` is the one to rank."""
        # Samples keep their numbers, and the classes that only the model knows come after them.
        places = zip(learnt, positions_in(labels.classes, learnt), strict=True)
        self.classes = [*labels.classes, *(name for name, at in places if at < 0)]
        self._meanings = torch.tensor(positions_in(self.classes, learnt), device=device)
        # A model would be marked down for answering with a class that the data has lost.
        self._is_absent = self._meanings >= len(labels.classes)
        self._positive = positive
        self._weights = _class_weights(labels).to(device) if labels.weights else None

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self._weights is None:
            return functional.cross_entropy(outputs, y, reduction="sum")
        return (functional.cross_entropy(outputs, y, reduction="none") * self._weights[y]).sum()

    def answers(self, outputs: Tensor, samples: int) -> tuple[Tensor, Tensor]:
        logits = self._logits(outputs)
        width = len(self.classes) if samples * len(self.classes) <= MOST_PROBABILITIES else 0
        details = torch.full((len(outputs), 1 + width), -torch.inf, device=outputs.device)
        details[:, 0] = logits.softmax(dim=1).amax(dim=1)
        if width:
            # In 32 bits, all confident answers would round to a tie.
            details[:, 1 + self._meanings] = logits.double().log_softmax(dim=1).float()
        return self._meanings[logits.argmax(dim=1)], details

    def totals(self, answers: Answers, in_full: bool = False) -> Totals:
        y, values, size = answers.labels.long(), answers.values.long(), len(self.classes)
        totals: Totals = {}
        if in_full and size <= _MOST_CONFUSION_CLASSES:
            counts = torch.bincount(y * size + values, minlength=size * size)
            totals["confusion"] = summed(counts).view(size, size).tolist()
        else:
            each = [torch.bincount(part, minlength=size) for part in (y[y == values], y, values)]
            totals["counts"] = summed(torch.stack(each)).tolist()
        if answers.details.shape[1] > 1:
            totals["ranking"] = ranking_scores(y, answers.details[:, 1:], self._positive)
        return totals

    def examples(
        self, answers: Answers, describe: Callable[[int], dict[str, Any]]
    ) -> dict[str, Any]:
        confidences = answers.details[:, 0]
        wrong = ((answers.labels != answers.values) & confidences.isfinite()).nonzero()[:, 0]
        rows = wrong[confidences[wrong].argsort(descending=True, stable=True)[:_SHOWN_MISTAKES]]
        own = [
            {
                "label": self.classes[int(answers.labels[row])],
                "predicted": self.classes[int(answers.values[row])],
                "confidence": confidences[row].item(),
                **describe(row),
            }
            for row in rows.tolist()
        ]
        mistakes = sorted(from_all_ranks(own), key=lambda each: -each["confidence"])
        return {"mistakes": mistakes[:_SHOWN_MISTAKES]}

    def predictions(self, outputs: Tensor) -> list[dict[str, Any]]:
        rows = self._logits(outputs).double().softmax(dim=1).tolist()
        return [
            {
                "label": self.classes[row.index(max(row))],
                "confidence": max(row),
                "probabilities": row,
            }
            for row in rows
        ]

    def _logits(self, outputs: Tensor) -> Tensor:
        return outputs[:, : len(self._meanings)].masked_fill(self._is_absent, -torch.inf)


def _class_weights(labels: Labels) -> Tensor:
    """Return weights whose mean over the samples is 1, so that they leave the step size alone."""
    counts = torch.tensor(labels.counts)
    if isinstance(labels.weights, dict):
        weights = torch.tensor([float(labels.weights.get(name, 1)) for name in labels.classes])
    else:
        weights = 1 / counts.clamp(min=1)
    return weights * (counts.sum() / (weights * counts).sum())
