"""Computes the cross-entropy of tokens with no second copy of the logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

# So many logits at a time are widened to 32 bits.
_CHUNK = {"cpu": 1 << 20, "cuda": 1 << 26}


class TokenLosses(torch.autograd.Function):
    """Returns each token's loss, and whether it was the likeliest.

    The backward pass turns the logits into their gradient in place. torch's own keeps three tensors
    of that size, each of which takes 600 MB for a thousand tokens of a large vocabulary.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        context.rows = max(1, _CHUNK[logits.device.type] // logits.shape[1])
        totals = torch.cat([each.float().logsumexp(1) for each in logits.split(context.rows)])
        own = logits.gather(1, targets[:, None])[:, 0]
        context.save_for_backward(logits, targets, totals)
        context.mark_non_differentiable(is_right := own >= logits.amax(1))
        return totals - own.float(), is_right

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        logits, targets, totals = context.saved_tensors
        chunks = (each.split(context.rows) for each in (logits, targets, totals, gradients[0]))
        for chunk, wanted, total, scale in zip(*chunks, strict=True):
            shares = chunk.float().sub_(total[:, None]).exp_()
            shares.scatter_add_(1, wanted[:, None], shares.new_full((len(wanted), 1), -1))
            chunk.copy_(shares.mul_(scale[:, None]))
        return logits, None
