"""What a model's outputs mean: its loss, its answers, and the totals that it is scored by."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from ..formats.scores import MOST_CONFUSION_CLASSES, Totals
from .ranking import MOST_PROBABILITIES, ranking_scores


class Classification:
    def __init__(
        self,
        classes: int,
        device: torch.device,
        meanings: Sequence[int] | None = None,
        weights: Tensor | None = None,
        present: int | None = None,
        positive: int | None = None,
    ) -> None:
        """`meanings` has the class of each output, for a model that numbers them otherwise.

        Only the first classes are `present` in the data. It may not answer with another.
        Of two classes, the `positive` one has its ranking scored.
        """
        self._classes, self._weights, self.positive = classes, weights, positive
        self._meanings = torch.tensor(meanings or range(classes), device=device)
        self._is_absent = self._meanings >= (present or classes)

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self._weights is None:
            return functional.cross_entropy(outputs, y, reduction="sum")
        return (functional.cross_entropy(outputs, y, reduction="none") * self._weights[y]).sum()

    def answers(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's most likely class, and its probability."""
        logits = self._logits(outputs)
        return self._meanings[logits.argmax(dim=1)], logits.softmax(dim=1).amax(dim=1)

    def ranked_classes(self, samples: int) -> int:
        """Return how many classes' probabilities are kept for each of so many samples."""
        return self._classes if samples * self._classes <= MOST_PROBABILITIES else 0

    def log_probabilities(self, outputs: Tensor) -> Tensor:
        """Return a column for each class. One that the model does not know has minus infinity."""
        table = torch.full((len(outputs), self._classes), -torch.inf, device=outputs.device)
        # In 32 bits, all confident answers would round to a tie.
        table[:, self._meanings] = self._logits(outputs).double().log_softmax(dim=1).float()
        return table

    def totals(
        self, y: Tensor, answers: Tensor, log_probabilities: Tensor, with_matrix: bool = False
    ) -> Totals:
        """Add up the answers of all ranks."""
        totals = self._counts(y.long(), answers.long(), with_matrix)
        if log_probabilities.shape[1]:
            totals["ranking"] = ranking_scores(y, log_probabilities, self.positive)
        return totals

    def _logits(self, outputs: Tensor) -> Tensor:
        return outputs[:, : len(self._meanings)].masked_fill(self._is_absent, -torch.inf)

    def _counts(self, y: Tensor, answers: Tensor, with_matrix: bool) -> Totals:
        size = self._classes
        if with_matrix and size <= MOST_CONFUSION_CLASSES:
            counts = torch.bincount(y * size + answers, minlength=size * size)
            return {"confusion": _summed(counts).view(size, size).tolist()}
        each = y[y == answers], y, answers
        counts = torch.stack([torch.bincount(labels, minlength=size) for labels in each])
        return {"counts": _summed(counts).tolist()}


class Regression:
    """The model's one output is the label in standard deviations from its mean."""

    def __init__(self, target: dict[str, float]) -> None:
        self._mean, self._std = target["mean"], target["std"]

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        wanted = ((y - self._mean) / self._std).float()
        return (outputs[:, 0].float() - wanted).square().sum() / 2

    def answers(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """In the label's own units. There is no probability."""
        values = outputs[:, 0].double() * self._std + self._mean
        return values, torch.full_like(values, torch.nan)

    def totals(
        self, y: Tensor, answers: Tensor, log_probabilities: Tensor, with_matrix: bool = False
    ) -> Totals:
        """Add up the errors of all ranks."""
        errors = answers - y
        own = y.new_tensor(len(y)), y.sum(), errors.abs().sum(), errors.square().sum()
        count, total, absolute, squared = _summed(torch.stack(own)).tolist()
        spread = _summed((y - total / count).square().sum()).item()
        return {"errors": [count, absolute, squared, spread]}


Objective = Classification | Regression


def class_weights(given: str | dict[str, float], classes: list[str], counts: Tensor) -> Tensor:
    """Their mean over the training samples is 1, so that they leave the learning rate alone."""
    if isinstance(given, dict):
        weights = torch.tensor(
            [float(given.get(name, 1)) for name in classes], device=counts.device
        )
    else:
        weights = 1 / counts.clamp(min=1)
    return weights * (counts.sum() / (weights * counts).sum())


def _summed(tensor: Tensor) -> Tensor:
    dist.all_reduce(tensor)
    return tensor
