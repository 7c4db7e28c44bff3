"""Runs a model over a rank's held-out or validation samples."""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..formats.events import Journal
from ..formats.scores import MOST_ANSWERS, Totals
from .batches import Feeder
from .models import has_channels_last, is_sharded, logits_of
from .objectives import Classification, Objective

_REPORT_SECONDS = 2.0


class Answers(NamedTuple):
    """For each of the rank's samples, in their order; and the loss of all together."""

    labels: Tensor
    values: Tensor
    confidences: Tensor
    loss: Tensor
    # A column for each class, or none where the ranking is not scored.
    log_probabilities: Tensor

    def totals(self, objective: Objective, with_matrix: bool = False) -> Totals:
        """Add up the answers of all ranks."""
        return objective.totals(self.labels, self.values, self.log_probabilities, with_matrix)


@torch.no_grad()
def answers_of(
    model: nn.Module,
    feeder: Feeder,
    objective: Objective,
    journal: Journal,
    with_loss: bool = False,
) -> Answers:
    model.eval()
    reported_at, ids, size = time.monotonic(), feeder.ids, feeder.batch_size
    table = torch.empty((3, len(ids)), dtype=torch.float64, device=feeder.device)
    loss, most = table.new_zeros(()), torch.tensor(len(ids), device=feeder.device)
    if any(map(is_sharded, model.parameters())):
        # Each pass gathers parameters from all ranks, also from one that has no samples left.
        dist.all_reduce(most, dist.ReduceOp.MAX)
    classifier = objective if isinstance(objective, Classification) else None
    width = classifier.ranked_classes(feeder.samples.in_split) if classifier else 0
    ranked = torch.empty((len(ids), width), device=feeder.device)
    starts, channels_last = range(0, int(most), size), has_channels_last(model)
    batches = feeder.fetch((np.array(ids[at : at + size], np.int64), "") for at in starts)
    for at, (x, y) in zip(starts, batches, strict=True):
        outputs = logits_of(model(feeder.preprocess(x, channels_last)))[: len(y)]
        for row, values in zip(table, (y, *objective.answers(outputs)), strict=True):
            row[at : at + len(y)] = values
        if classifier and width:
            ranked[at : at + len(y)] = classifier.log_probabilities(outputs)
        if with_loss:
            loss += objective.loss(outputs, y)
        if time.monotonic() - reported_at > _REPORT_SECONDS:
            # A long silence would be taken for a hang.
            journal.write("scoring")
            reported_at = time.monotonic()
    return Answers(table[0], table[1], table[2], loss, ranked)


def first_of_all_ranks(values: Tensor, feeder: Feeder) -> list[float]:
    """Join the ranks' values for the first samples of the split, which stand for all of it."""
    joined = values.new_zeros(min(feeder.samples.in_split, MOST_ANSWERS))
    own = joined[feeder.ids.start : feeder.ids.stop]
    own.copy_(values[: len(own)])
    dist.all_reduce(joined)
    return joined.tolist()
