"""Lays rows out in passes of a bounded size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...formats.tokens import BEGINS, TRAINED, Encoded

# A matrix product works on tiles of so many tokens, so filling one up costs little.
_TILE = 128
_WIDTHS_PER_DOUBLING = 8
_FEWEST_SEQUENCES = 16
# For a rank that has no rows left, yet must take part in a pass.
FILLER = Encoded(np.zeros(2, np.int32), np.array([BEGINS, 0], np.uint8))

# A sequence, after the number of its row in the batch.
Numbered = tuple[int, Encoded]


class Pass(NamedTuple):
    """One forward pass: sequences packed into one line, or else a padded line for each."""

    inputs: Tensor
    positions: Tensor | None
    # The sequences' lengths, or for FlashAttention their offsets in the line and its end.
    sequences: tuple[int, ...] | Tensor
    # For each trained token: the input that predicts it, the token, and its row in the batch.
    sources: Tensor
    targets: Tensor
    owners: Tensor
    rows: int

    def to(self, device: torch.device) -> Pass:
        tensors = {name: each for name, each in self._asdict().items() if isinstance(each, Tensor)}
        moved: Any = {name: each.to(device, non_blocking=True) for name, each in tensors.items()}
        return self._replace(**moved)

    def with_offsets(self) -> Pass:
        offsets = np.cumsum([0, *self.sequences], dtype=np.int32)
        return self._replace(sequences=torch.from_numpy(offsets))


class Buckets:
    """Pads packed passes to a few shapes, since a CUDA graph serves only one."""

    def __init__(self) -> None:
        # These only grow, so that soon all passes of one width have one shape.
        self._sequences, self._trained_quarters = _FEWEST_SEQUENCES, 1

    def fill(self, given: Pass) -> Pass:
        """Pad a pass. Its first row then stands for all real tokens, and its second is filler."""
        assert given.positions is not None
        tokens, trained = given.inputs.shape[1], len(given.targets)
        step = max(_TILE, (1 << tokens.bit_length() - 1) // _WIDTHS_PER_DOUBLING)
        width = math.ceil(tokens / step) * step
        # The padding is a sequence of its own, and empty ones follow it.
        lengths = *given.sequences, width - tokens
        self._sequences = max(self._sequences, 1 << (len(lengths) - 1).bit_length())
        self._trained_quarters = max(self._trained_quarters, math.ceil(4 * trained / width))
        untrained = 0, width * self._trained_quarters // 4 - trained
        return Pass(
            inputs=pad(given.inputs, (0, width - tokens)),
            positions=pad(given.positions, (0, width - tokens)),
            sequences=(*lengths, *[0] * (self._sequences - len(lengths))),
            sources=pad(given.sources, untrained),
            targets=pad(given.targets, untrained),
            owners=pad(torch.zeros_like(given.owners), untrained, value=1),
            rows=2,
        )


def group(rows: Sequence[Encoded], most_tokens: int, packs: bool) -> list[list[Numbered]]:
    """Divide the rows' sequences among few passes. One that is over the limit goes alone."""
    sequences = [(number, each) for number, row in enumerate(rows) for each in row.sequences()]
    groups: list[list[Numbered]] = []
    rooms: list[int] = []
    for number, sequence in sorted(sequences, key=lambda each: -len(each[1].tokens)):
        for at, members in enumerate(groups):
            # Padding makes each as long as its group's first.
            if (size := len((sequence if packs else members[0][1]).tokens)) <= rooms[at]:
                members.append((number, sequence))
                rooms[at] -= size
                break
        else:
            groups.append([(number, sequence)])
            rooms.append(most_tokens - len(sequence.tokens))
    return groups


def lay_out(members: Sequence[Numbered], rows: int, packs: bool) -> Pass:
    # A sequence's last token is only a target.
    lengths = tuple(len(each.tokens) - 1 for _, each in members)
    width = max(lengths)
    starts = np.cumsum([0, *lengths[:-1]]) if packs else width * np.arange(len(members))
    # Padding follows all real tokens, so a causal model needs no mask for it.
    inputs = np.zeros(sum(lengths) if packs else width * len(members), np.int64)
    sources, targets, owners = [], [], []
    for (number, (tokens, marks)), start in zip(members, starts, strict=True):
        inputs[start : start + len(tokens) - 1] = tokens[:-1]
        trained = np.flatnonzero(marks & TRAINED)
        sources.append(start + trained - 1)
        targets.append(tokens[trained])
        owners.append(np.full(len(trained), number))

    def tensor(parts: Sequence[Any]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts, dtype=np.int64))

    lines = tensor([inputs]).view(1 if packs else len(members), -1)
    positions = tensor([np.arange(each) for each in lengths])[None] if packs else None
    return Pass(lines, positions, lengths, tensor(sources), tensor(targets), tensor(owners), rows)
