"""Defines what the loop and scoring ask of a rank's samples, whatever their kind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..formats.arrays import Array
from .order import Step
from .samples import Samples


class Work(NamedTuple):
    """One rank's part of an optimizer step."""

    # The inputs and labels of each forward and backward pass, and the number of those.
    passes: Iterator[tuple[Any, Tensor]]
    length: int
    # How many terms this rank's loss is a sum of, and the factor that makes it a share of the mean.
    terms: int
    weight: float | Tensor
    tokens: int = 0


class BatchSource(ABC):
    # Whether the shape of a pass, and the number of passes, change from step to step.
    has_many_shapes = False
    why_no_graphs: str | None = None

    def __init__(self, samples: Samples, device: torch.device, batch_size: int) -> None:
        self.samples, self.ids = samples, samples.ids
        self.device, self.batch_size = device, batch_size

    @abstractmethod
    def fetch(self, batches: Iterable[tuple[Array, str]]) -> Generator[Any, None, None]:
        """Yield the inputs and labels for each list of samples and seed."""

    def preprocess(self, x: Any, channels_last: bool) -> Any:
        """Turn a fetched batch into the model's input."""
        return x

    def in_fixed_shape(self, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        """Pad a pass to one of a few shapes. Its inputs are then a named tuple, on the device."""
        raise NotImplementedError

    def work_of(self, step: Step, batches: Iterator[Any], ranks_agree: bool) -> Work:
        """Take a step's batches. Unless `ranks_agree`, the ranks do not talk in this step."""
        count, samples = len(step.batches), sum(map(len, step.batches))
        # The mean over ranks is then the mean over samples, however uneven the batches.
        return Work(islice(batches, count), count, samples, dist.get_world_size() / step.samples)
