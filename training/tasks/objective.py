"""Defines what the training loop, scoring and `predict` ask of a task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from .base import Totals


class Answers(NamedTuple):
    """A row for each of one rank's samples, in their order."""

    labels: Tensor
    values: Tensor
    # What else the task keeps of each sample.
    details: Tensor
    # Of all the samples together, if it was asked for.
    loss: Tensor


class Objective(ABC):
    """Says what a model's outputs mean. All ranks call `totals` and `examples` together."""

    # The classes that its answers are numbered by, if it has any.
    classes: list[str]

    @abstractmethod
    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the sum of the samples' losses."""

    @abstractmethod
    def answers(self, outputs: Tensor, samples: int) -> tuple[Tensor, Tensor]:
        """Return a batch's `values` and `details`. The whole split has so many `samples`."""

    @abstractmethod
    def totals(self, answers: Answers, in_full: bool = False) -> Totals:
        """Add up the answers of all ranks. `in_full` adds what only the report shows."""

    @abstractmethod
    def examples(
        self, answers: Answers, describe: Callable[[int], dict[str, Any]]
    ) -> dict[str, Any]:
        """Pick samples of all ranks for the report. `describe` takes a row of the answers."""

    @abstractmethod
    def predictions(self, outputs: Tensor) -> list[dict[str, Any]]:
        """Return each sample's `label` and `confidence`, and any `probabilities`."""


def summed(tensor: Tensor) -> Tensor:
    """Add a tensor up over all ranks, in place."""
    dist.all_reduce(tensor)
    return tensor


def from_all_ranks(own: list[Any]) -> list[Any]:
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return [each for part in gathered for each in part]
