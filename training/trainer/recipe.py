"""Defines how a family of models is built, fed and saved."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..formats.events import Journal
from ..formats.model import ModelDescription
from ..formats.shards import Dataset, Split
from ..formats.spec import TrainerSpec
from .feeding import BatchSource


class Unfit(Exception):
    """The champion cannot be run on this run's data."""


@dataclass(frozen=True)
class Written:
    """What a model has written for some held-out prompts, and the scores that follow from it."""

    answers: list[dict[str, Any]] = field(default_factory=list)
    totals: dict[str, float] = field(default_factory=dict)


class Recipe(ABC):
    """All ranks call each method together."""

    def __init__(
        self, spec: TrainerSpec, dataset: Dataset, device: torch.device, journal: Journal
    ) -> None:
        self.spec, self.dataset, self.device, self.journal = spec, dataset, device, journal

    @abstractmethod
    def new_model(self) -> nn.Module:
        """Return the model to train, with its first weights on rank 0 at least."""

    @abstractmethod
    def feeder(self, model: nn.Module, split: Split) -> BatchSource:
        """Return this rank's samples of a split, for a model that is on its device."""

    @abstractmethod
    def describe(self, feeder: Any, row: int) -> dict[str, Any]:
        """Describe one of the feeder's samples for the report."""

    @abstractmethod
    def save(self, model: nn.Module, tensors: Iterator[tuple[str, Tensor]], folder: Path) -> None:
        """Write the model folder on rank 0."""

    @abstractmethod
    def champion(self, description: ModelDescription, folder: Path) -> nn.Module:
        """Load the champion. Unless it is to be sharded, it is on the device."""

    @abstractmethod
    def champions_feeder(self, model: nn.Module, description: ModelDescription) -> BatchSource:
        """Return this rank's held-out samples, as the champion reads them."""

    def untuned(self) -> nn.Module | None:
        """Load the model as it was before training, if it could do the task then."""
        return None

    def write(self, model: nn.Module, feeder: Any, only_shown: bool = False) -> Written:
        """Have a model that generates answer some of the held-out prompts."""
        return Written()

    def note(self, text: str) -> None:
        if dist.get_rank() == 0:
            self.journal.note(text)
