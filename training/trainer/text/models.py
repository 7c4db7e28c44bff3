"""Wraps a network of transformers as a language model or a classifier of texts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList

from ...formats.tokens import TRAINED, Encoded, Encoder, Row, context_length, encode_text
from ..models import Pretrained
from .attention import attend_by_sequence, window_of
from .loss import TokenLosses
from .packing import FILLER, Pass, group, lay_out

# The tokens of a pass, unless one row has more. Larger passes gain little for their memory.
USUAL_PASS_TOKENS = {"cpu": 384, "cuda": 8192}
_PROBE_TOKENS = 8
# How far packing may move the logits, as a share of their spread: in 32 bits, and in 16.
_ROUNDING, _HALF_ROUNDING = 1e-3, 0.1
_PROMPTS_AT_ONCE = 16


class TextModel(Pretrained):
    def __init__(
        self, network: Any, adapted: Any, tokenizer: Any, frozen_type: torch.dtype, max_length: int
    ) -> None:
        """Wrap a network. `adapted` is PEFT's own wrapper of it, if it has an adapter."""
        super().__init__(network, adapted is not None, frozen_type)
        # Not as a submodule, or its weights would be listed twice.
        self.adapted: Any
        vars(self)["adapted"] = adapted
        self.tokenizer, self.max_length = tokenizer, max_length
        self.context = context_length(network.config, tokenizer)
        # cuDNN's attention, which torch prefers on new GPUs, compiles a kernel for each length.
        torch.backends.cuda.enable_cudnn_sdp(False)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def encode(self, row: Row) -> Encoded:
        return encode_text(self.tokenizer, row["text"], self.max_length)


class TextClassifier(TextModel):
    def forward(self, rows: Sequence[Encoded]) -> Tensor:
        logits: Tensor = self.network(**self.padded(rows or [FILLER])).logits
        return logits.float()

    def padded(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        lengths = np.array([len(each.tokens) for each in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.full(mask.shape, self.tokenizer.pad_token_id)
        tokens[mask] = np.concatenate([each.tokens for each in rows])
        given = {"input_ids": tokens, "attention_mask": mask}
        return {name: torch.from_numpy(each).long().to(self.device) for name, each in given.items()}


class LanguageModel(TextModel):
    """Its outputs for a row are its summed loss, its right tokens and its trained tokens."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # A champion is scored on rows that may be longer than its own were.
        self.encoder = Encoder(self.tokenizer, self.context)
        self.pass_tokens, self.packs, self._attends_by_sequence = 0, False, False
        # A base model's own list may lack the token by which its template ends a turn.
        generation = self.network.generation_config
        known: Any = [] if generation.eos_token_id is None else np.ravel(generation.eos_token_id)
        generation.eos_token_id = list(dict.fromkeys([*map(int, known), *self.encoder.stop_tokens]))

    def encode(self, row: Row) -> Encoded:
        return self.encoder.encode(row)

    def forward(self, given: Pass | Sequence[Encoded]) -> Tensor:
        if not isinstance(given, Pass):
            return torch.stack([self.forward(each) for each in self.passes(given)]).sum(0)
        given = given.to(self.device)
        losses, are_right = TokenLosses.apply(self._logits(given), given.targets)
        by_token = torch.stack([losses, are_right.float(), torch.ones_like(losses)], 1)
        return by_token.new_zeros(given.rows, 3).index_add(0, given.owners, by_token)

    def passes(self, rows: Sequence[Encoded]) -> list[Pass]:
        groups = group(rows, self.pass_tokens, self.packs)
        groups += [[(0, FILLER)]] * (self._on_all_ranks(max(len(groups), 1)) - len(groups))
        return [lay_out(members, len(rows), self.packs) for members in groups]

    @torch.no_grad()
    def start_packing(self) -> bool:
        """Pack rows from now on, if that is seen to change nothing. Return whether they are.

        Masks do not keep rows apart in recurrent or convolutional layers, and some models ignore
        the positions that they are given.
        """
        was_training = self.training
        self.eval()
        apart = self._logits(self._probe(packs=False).to(self.device))
        self._attends_by_sequence = attend_by_sequence(self.network)
        try:
            change = _change(apart, self._logits(self._probe(packs=True).to(self.device)))
        except (TypeError, ValueError, NotImplementedError):
            change = math.inf
        self.train(was_training)
        is_exact = all(each.dtype == torch.float32 for each in self.parameters())
        self.packs = change < (_ROUNDING if is_exact else _HALF_ROUNDING)
        return self.packs

    def why_no_flash_attention(self, longest: int) -> str | None:
        """Try FlashAttention, for rows of up to `longest` tokens. Return None if it will do."""
        if not (self.packs and self._attends_by_sequence):
            return "its rows are not packed, or the model has an attention of its own"
        if self.is_sharded:
            return "the model is sharded"
        if self.frozen_type == torch.float32:
            return "train.precision is fp32"
        if longest > window_of(self.network.config.get_text_config()):
            return "some rows are longer than the model's window of attention"
        was_training, probe = self.training, self._probe(packs=True)
        first = next(each for each in self.parameters() if each.requires_grad)
        self.eval()
        try:
            with torch.autocast(self.device.type, self.frozen_type):
                with torch.no_grad():
                    usual = self._logits(probe.to(self.device))
                flashed = self._logits(probe.with_offsets().to(self.device))
            # Some GPUs have a forward kernel for wide heads, and no backward one.
            torch.autograd.grad(flashed.mean(), first, allow_unused=True)
        except (RuntimeError, TypeError, ValueError) as error:
            return str(error).strip().partition("\n")[0]
        finally:
            self.train(was_training)
        is_alike = _change(usual, flashed.detach()) < _HALF_ROUNDING
        return None if is_alike else "it changes the model's outputs"

    @torch.no_grad()
    def answer(
        self, prompts: Sequence[list[int]], most: int, beat: Callable[[], None] = lambda: None
    ) -> list[dict[str, Any]]:
        """Return the likeliest `answer` to each prompt, and whether it has `finished` by itself."""
        self.eval()
        stops, found = self.network.generation_config.eos_token_id, {}
        batches = list(self._batches(prompts, most))
        batches += [{-1: stops[:1]}] * (self._on_all_ranks(len(batches)) - len(batches))
        for batch in batches:
            width = max(map(len, batch.values()))
            inputs = [stops[:1] * (width - len(each)) + each for each in batch.values()]
            mask = [[0] * (width - len(each)) + [1] * len(each) for each in batch.values()]
            lines = self.network.generate(
                input_ids=torch.tensor(inputs, device=self.device),
                attention_mask=torch.tensor(mask, device=self.device),
                max_new_tokens=max(1, min(most, self.context - width)),
                do_sample=False,
                num_beams=1,
                use_cache=True,
                pad_token_id=stops[0],
                synced_gpus=self.is_sharded,
                stopping_criteria=StoppingCriteriaList([_Beat(beat)]),
            )
            for number, line in zip(batch, lines[:, width:].tolist(), strict=True):
                end = next((at for at, token in enumerate(line) if token in stops), None)
                text = self.tokenizer.decode(line[:end])
                found[number] = {"answer": text.strip(), "finished": end is not None}
        return [found[number] for number in range(len(prompts))]

    def _batches(self, prompts: Sequence[list[int]], most: int) -> Iterator[dict[int, list[int]]]:
        """Group prompts of like length. One that leaves too little room would cut others short."""
        batch: dict[int, list[int]] = {}
        for number, prompt in sorted(enumerate(prompts), key=lambda each: len(each[1])):
            tokens = (len(batch) + 1) * len(prompt)
            is_full = len(batch) == _PROMPTS_AT_ONCE or tokens > USUAL_PASS_TOKENS["cuda"]
            if batch and (is_full or len(prompt) + most > self.context):
                yield batch
                batch = {}
            batch[number] = prompt
        if batch:
            yield batch

    def _on_all_ranks(self, passes: int) -> int:
        """Return the passes to make. Each pass of a sharded model needs all ranks."""
        if not self.is_sharded:
            return passes
        dist.all_reduce(most := torch.tensor(passes, device=self.device), dist.ReduceOp.MAX)
        return int(most)

    def _probe(self, packs: bool) -> Pass:
        vocabulary = self.tokenizer.vocab_size
        tokens = np.random.default_rng(0).integers(vocabulary, size=(2, _PROBE_TOKENS))
        marks = np.array([0] + [TRAINED] * (_PROBE_TOKENS - 1), np.uint8)
        return lay_out([(at, Encoded(each, marks)) for at, each in enumerate(tokens)], 2, packs)

    def _logits(self, given: Pass) -> Tensor:
        """Return the logits for the trained tokens. The output layer is not given the others."""

        def select(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return inputs[0].flatten(0, 1).index_select(0, given.sources)[None], *inputs[1:]

        options: dict[str, Any] = {"use_cache": False}
        if given.positions is not None:
            options["position_ids"] = given.positions
        if isinstance(given.sequences, Tensor):
            width, unread = given.inputs.shape[1], given.inputs.new_ones((), dtype=torch.bool)
            # Given no mask, transformers builds one from the positions, and waits for the GPU.
            options["attention_mask"] = unread.expand(1, 1, width, width)
            options["sequence_offsets"] = given.sequences
        elif given.positions is not None and self._attends_by_sequence:
            options["sequence_lengths"] = given.sequences
        with self.network.get_output_embeddings().register_forward_pre_hook(select):
            logits: Tensor = self.network(input_ids=given.inputs, **options).logits
        # Unlike an index, this has a gradient that is no new tensor.
        return logits.squeeze(0)


def _change(usual: Tensor, other: Tensor) -> float:
    """Return how far any token's logits have moved, as a share of their spread."""
    return float(((other.float() - usual.float()).std(1) / usual.float().std(1)).max())


class _Beat(StoppingCriteria):  # type: ignore[misc]
    """Stops nothing, and reports each step, since a long silence would be taken for a hang."""

    def __init__(self, beat: Callable[[], None]) -> None:
        self._beat = beat

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        self._beat()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)
