"""Runs a model over a rank's held-out or validation samples."""

from __future__ import annotations

import time

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..formats.events import Journal
from ..tasks.objective import Answers, Objective, summed
from .feeding import BatchSource
from .models import has_channels_last, is_sharded, logits_of

_REPORT_SECONDS = 2.0
# The gate estimates a score's noise from the answers for so many held-out samples at most.
_MOST_ANSWERS = 20_000


@torch.no_grad()
def answers_of(
    model: nn.Module,
    feeder: BatchSource,
    objective: Objective,
    journal: Journal,
    with_loss: bool = False,
) -> Answers:
    model.eval()
    reported_at, ids, size = time.monotonic(), feeder.ids, feeder.batch_size
    labels, values = torch.empty((2, len(ids)), dtype=torch.float64, device=feeder.device)
    loss, most = labels.new_zeros(()), torch.tensor(len(ids), device=feeder.device)
    if any(map(is_sharded, model.parameters())):
        # Each pass gathers parameters from all ranks, also from one that has no samples left.
        dist.all_reduce(most, dist.ReduceOp.MAX)
    # Even a rank with no samples makes one pass, from which it learns the width of the details.
    starts, channels_last = range(0, max(int(most), 1), size), has_channels_last(model)
    batches = feeder.fetch((np.array(ids[at : at + size], np.int64), "") for at in starts)
    for at, (x, y) in zip(starts, batches, strict=True):
        outputs = logits_of(model(feeder.preprocess(x, channels_last)))[: len(y)]
        answers, of_batch = objective.answers(outputs, feeder.samples.in_split)
        if not at:
            details = of_batch.new_empty((len(ids), of_batch.shape[1]))
        for whole, part in ((labels, y), (values, answers), (details, of_batch)):
            whole[at : at + len(y)] = part
        if with_loss:
            loss += objective.loss(outputs, y)
        if time.monotonic() - reported_at > _REPORT_SECONDS:
            # A long silence would be taken for a hang.
            journal.write("scoring")
            reported_at = time.monotonic()
    return Answers(labels, values, details, loss)


def first_of_all_ranks(values: Tensor, feeder: BatchSource) -> list[float]:
    """Join the ranks' values for the first samples of the split, which stand for all of it."""
    joined = values.new_zeros(min(feeder.samples.in_split, _MOST_ANSWERS))
    own = joined[feeder.ids.start : feeder.ids.stop]
    own.copy_(values[: len(own)])
    return summed(joined).tolist()
