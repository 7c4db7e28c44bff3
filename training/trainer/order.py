"""Decides which samples each rank trains on, and when.

The position in an epoch is global, so a run can resume on any number of ranks and still see each
sample of that epoch once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from ..formats.arrays import Array
from ..formats.holdout import hash_text, scramble


@dataclass
class Position:
    epoch: int = 0
    # Each entry: under these bounds, every rank took that many of the samples left to it.
    taken: list[tuple[list[int], int]] = field(default_factory=list)

    def advance(self, bounds: list[int], samples: int) -> None:
        if self.taken and self.taken[-1][0] == bounds:
            samples += self.taken.pop()[1]
        self.taken.append((bounds, samples))


@dataclass(frozen=True)
class Step:
    # This rank's batches. There is always one, if only an empty one.
    batches: list[Array]
    # Over all ranks: the samples in this step, and those of the epoch that came before it.
    samples: int
    samples_before: int


class EpochPlan:
    """The remaining batches of an epoch. All ranks take the same number of steps."""

    def __init__(
        self,
        position: Position,
        bounds: list[int],
        rank: int,
        seed: int,
        batch: int,
        batches: int,
        in_lockstep: bool = False,
    ) -> None:
        """Order a rank's samples. In lockstep, empty batches keep all ranks' counts equal."""
        self.epoch = position.epoch
        self._salt = np.uint64(hash_text(f"{seed}/{position.epoch}"))
        self._left = np.ones(bounds[-1], bool)
        for earlier_bounds, taken in position.taken:
            for start, stop in pairwise(earlier_bounds):
                self._left[self._shuffled(start, stop)[:taken]] = False
        self._own = self._shuffled(bounds[rank], bounds[rank + 1])
        self._counts = [int(self._left[start:stop].sum()) for start, stop in pairwise(bounds)]
        self._batch, self._in_lockstep = batch, in_lockstep
        self.per_rank = batch * batches

    def __iter__(self) -> Iterator[Step]:
        before = len(self._left) - sum(self._counts)
        for index in range(math.ceil(max(self._counts) / self.per_rank)):
            start = index * self.per_rank
            own = self._own[start : start + self.per_rank]
            most = min(max(self._counts) - start, self.per_rank) if self._in_lockstep else len(own)
            batches = [own[at : at + self._batch] for at in range(0, most or 1, self._batch)]
            samples = sum(min(max(count - start, 0), self.per_rank) for count in self._counts)
            yield Step(batches, samples, before)
            before += samples

    def _shuffled(self, start: int, stop: int) -> Array:
        ids = start + np.flatnonzero(self._left[start:stop])
        return ids[np.argsort(scramble(ids.astype(np.uint64) + self._salt))]
