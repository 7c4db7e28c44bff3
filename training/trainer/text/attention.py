"""Keeps packed sequences from seeing each other."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

_BY_SEQUENCE = "by_sequence"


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


def window_of(config: Any) -> float:
    """Return the length up to which every layer sees all of a sequence."""
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return min(filter(None, windows), default=math.inf)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    sequence_lengths: tuple[int, ...] = (),
    sequence_offsets: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if sequence_offsets is not None:
        return _flash_attention(query, key, value, sequence_offsets, options), None
    usual = AttentionInterface()["sdpa"]
    if len(sequence_lengths) < 2 or options.get("position_bias") is not None:
        return usual(module, query, key, value, attention_mask, **options)[0], None
    outputs, start, window = [], 0, window_of(module.config)
    for parts in zip(*(x.split(sequence_lengths, 2) for x in (query, key, value)), strict=True):
        own = slice(start, start := start + parts[0].shape[2])
        # With no mask, attention is causal and takes the fastest kernel.
        needs_mask = attention_mask is not None and parts[0].shape[2] > window
        mask = attention_mask[:, :, own, own] if needs_mask else None  # type: ignore[index]
        outputs.append(usual(module, *parts, mask, **options)[0])
    return torch.cat(outputs, 1), None


def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, options: dict[str, Any]
) -> Tensor:
    """Attend within all sequences in one kernel, which reads their offsets on the GPU."""
    if any(options.get(name) is not None for name in ("position_bias", "softcap")):
        raise NotImplementedError("FlashAttention cannot change the scores")
    # Under autocast, rotary embeddings may have widened the queries and keys again.
    by_token = (each.squeeze(0).transpose(0, 1).to(value.dtype) for each in (query, key, value))
    width = query.shape[2]
    # torch's varlen_attn wraps this, but only from 2.10 on, and with other arguments each release.
    output: Tensor = torch.ops.aten._flash_attention_forward(
        *by_token,
        cum_seq_q=offsets,
        cum_seq_k=offsets,
        max_q=width,
        max_k=width,
        dropout_p=options.get("dropout", 0.0),
        is_causal=True,
        return_debug_mask=False,
        scale=options.get("scaling"),
    )[0]
    return output.unsqueeze(0)
