"""Adds up a language model's losses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base import Totals
from ..objective import Answers, Objective, summed


class NextToken(Objective):
    """A row's outputs are its summed loss, its tokens that were right, and its trained tokens.

    The model sums them itself, since the logits of a whole batch would take gigabytes.
    """

    def __init__(self) -> None:
        self.classes = []

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs[:, 0].sum()

    def answers(self, outputs: Tensor, samples: int) -> tuple[Tensor, Tensor]:
        return outputs[:, 0], outputs[:, 1:]

    def totals(self, answers: Answers, in_full: bool = False) -> Totals:
        columns = answers.values, answers.labels, *answers.details.double().unbind(1)
        sums = summed(torch.stack([each.sum() for each in columns])).tolist()
        return dict(zip(("loss_sum", "tokens", "right", "own_tokens"), sums, strict=True))

    def examples(
        self, answers: Answers, describe: Callable[[int], dict[str, Any]]
    ) -> dict[str, Any]:
        # The report shows what the model writes, and not its worst losses.
        return {}

    def predictions(self, outputs: Tensor) -> list[dict[str, Any]]:
        return [{"loss": loss / max(tokens, 1)} for loss, _, tokens in outputs.tolist()]
