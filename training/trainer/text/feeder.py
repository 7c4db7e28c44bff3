"""Feeds tokenised rows to a model."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ...formats.arrays import Array
from ...formats.tokens import Encoded, Row
from ...tasks.objective import summed
from ..feeding import BatchSource, Work
from ..order import Step
from ..samples import Samples
from .models import LanguageModel, TextModel
from .packing import Buckets, Pass


class TextFeeder(BatchSource):
    has_many_shapes = True

    def __init__(
        self, samples: Samples, model: TextModel, batch_size: int, tokenises: bool = False
    ) -> None:
        """With `tokenises`, held-out rows go through the model's own tokenizer and template."""
        super().__init__(samples, model.device, batch_size)
        self._model, self._tokenises, self._buckets = model, tokenises, Buckets()

    def fetch(
        self, batches: Iterable[tuple[Array, str]]
    ) -> Generator[tuple[list[Encoded], Tensor], None, None]:
        for ids, _ in batches:
            encoded, y = self.samples.tokens(ids)
            if self._tokenises:
                encoded = [*map(self._model.encode, self.rows(ids))]
            yield encoded, torch.from_numpy(y).to(self.device, non_blocking=True)

    def rows(self, ids: Array | range) -> list[Row]:
        """Return held-out rows as text."""
        return [*map(json.loads, self.samples.files(np.array(ids, np.int64))[0])]

    def work_of(self, step: Step, batches: Iterator[Any], ranks_agree: bool) -> Work:
        own = list(islice(batches, len(step.batches)))
        tokens = sum(len(row.tokens) for rows, _ in own for row in rows)
        if not isinstance(model := self._model, LanguageModel):
            return super().work_of(step, iter(own), ranks_agree)._replace(tokens=tokens)
        passes = [(each, y) for rows, y in own for each in model.passes(rows)]
        trained = sum(row.trained for rows, _ in own for row in rows)
        # Each token counts the same, however rows fall to passes and ranks.
        weight: float | Tensor = 1 / max(trained, 1)
        if ranks_agree and dist.get_world_size() > 1:
            weight = dist.get_world_size() / summed(torch.tensor(trained, device=self.device))
        return Work(iter(passes), len(passes), trained, weight, tokens)

    def in_fixed_shape(self, x: Pass, y: Tensor) -> tuple[Pass, Tensor]:
        # With one label, the step takes the padded pass's second row for filler.
        return self._buckets.fill(x).with_offsets().to(self.device), y.new_zeros(1)
