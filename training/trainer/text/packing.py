"""Lays rows out in passes of a bounded size, and keeps packed rows from seeing each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ...formats.tokens import BEGINS, TRAINED, Encoded

_BY_SEQUENCE = "by_sequence"
# For a rank that has no rows left, yet must take part in a pass.
FILLER = Encoded(np.zeros(2, np.int32), np.array([BEGINS, 0], np.uint8))

# A sequence, after the number of its row in the batch.
Numbered = tuple[int, Encoded]


@dataclass(frozen=True)
class Pass:
    """One forward pass: sequences packed into one line, or else a padded line for each."""

    inputs: Tensor
    positions: Tensor | None
    lengths: list[int]
    # For each trained token: the input that predicts it, the token, and its row in the batch.
    sources: Tensor
    targets: Tensor
    owners: Tensor
    rows: int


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


def lay_out(members: Sequence[Numbered], rows: int, packs: bool, device: torch.device) -> Pass:
    # A sequence's last token is only a target.
    lengths = [len(each.tokens) - 1 for _, each in members]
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
        return torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(device, non_blocking=True)

    lines = tensor([inputs]).view(1 if packs else len(members), -1)
    positions = tensor([np.arange(each) for each in lengths])[None] if packs else None
    return Pass(lines, positions, lengths, tensor(sources), tensor(targets), tensor(owners), rows)


def attend_by_sequence(network: Any) -> bool:
    """Have the network attend within each packed sequence, if it lets us. Return whether it does.

    Its own way is a mask over the whole line, whose cost grows with the square of that line.
    """
    if not network.is_backend_compatible() or network.config._attn_implementation != "sdpa":
        return False
    AttentionInterface.register(_BY_SEQUENCE, _attention)
    AttentionMaskInterface.register(_BY_SEQUENCE, AttentionMaskInterface()["sdpa"])
    network.set_attn_implementation(_BY_SEQUENCE)
    return True


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    sequence_lengths: list[int] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    usual = AttentionInterface()["sdpa"]
    if len(sequence_lengths or ()) < 2 or options.get("position_bias") is not None:
        return usual(module, query, key, value, attention_mask, **options)[0], None
    config = module.config
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    window = min(filter(None, windows), default=query.shape[2])
    outputs, start = [], 0
    for parts in zip(*(x.split(sequence_lengths, 2) for x in (query, key, value)), strict=True):
        own = slice(start, start := start + parts[0].shape[2])
        # With no mask, attention is causal and takes the fastest kernel.
        needs_mask = attention_mask is not None and parts[0].shape[2] > window
        mask = attention_mask[:, :, own, own] if needs_mask else None  # type: ignore[index]
        outputs.append(usual(module, *parts, mask, **options)[0])
    return torch.cat(outputs, 1), None
