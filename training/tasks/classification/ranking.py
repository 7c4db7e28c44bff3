"""Scores how well a classifier's probabilities rank the samples: AUC and average precision."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

# These scores need every sample's probability of every class. With more, they are left out.
MOST_PROBABILITIES = 100_000_000


def ranking_scores(labels: Tensor, scores: Tensor, positive: int | None) -> dict[str, float]:
    """Return the exact scores over all ranks, each of which keeps its own samples' `scores`.

    They are those of the `positive` class, or else the mean of each class against the rest.
    """
    labels, device = labels.long(), labels.device
    sizes = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=device)
    sizes[dist.get_rank()] = len(labels)
    dist.all_reduce(sizes)
    first, total = int(sizes[: dist.get_rank()].sum()), int(sizes.sum())

    # Every sample's label, and the score that it has for that label.
    joined = torch.zeros((2, total), dtype=torch.float64, device=device)
    joined[0, first : first + len(labels)] = labels
    joined[1, first : first + len(labels)] = scores.gather(1, labels[:, None])[:, 0]
    dist.all_reduce(joined)
    members = {
        int(label): (joined[0] == label).nonzero()[:, 0]
        for label in joined[0].unique().tolist()
        if positive in (None, label)
    }
    members = {label: rows for label, rows in members.items() if len(rows) < total}

    # For each sample, how many of all samples score lower for its label, and how many no higher.
    counts = torch.zeros((2, total), dtype=torch.int64, device=device)
    for label, rows in members.items():
        counts[:, rows] = _counts_below(scores[:, label], joined[1, rows].to(scores.dtype))
    dist.all_reduce(counts)

    areas, precisions = [], []
    for rows in members.values():
        of_all, of_own = counts[:, rows].double(), _counts_below(joined[1, rows], joined[1, rows])
        # A tie with a sample of another class counts half.
        areas.append((of_all - of_own).mean() / (total - len(rows)))
        precisions.append(((len(rows) - of_own[0]) / (total - of_all[0])).mean())
    if not members or joined[1].isnan().any():
        return {}
    return {
        "auc": torch.stack(areas).mean().item(),
        "average_precision": torch.stack(precisions).mean().item(),
    }


def _counts_below(values: Tensor, thresholds: Tensor) -> Tensor:
    ordered = values.sort().values.contiguous()
    return torch.stack([torch.searchsorted(ordered, thresholds, right=r) for r in (False, True)])
