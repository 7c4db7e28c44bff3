"""Takes one optimizer step: the forward and backward passes, the exchange and the update."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..formats.spec import Settings, TrainerSpec
from ..tasks.objective import Objective
from .batches import Batch
from .feeding import BatchSource, Work
from .graphs import CudaGraphs
from .models import has_channels_last, logits_of
from .order import Step
from .state import TrainingState

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def with_precision(spec: TrainerSpec, device: torch.device) -> TrainerSpec:
    """Return the spec with a real precision in place of `auto`."""
    if spec.settings.precision != "auto":
        return spec
    return replace(spec, settings=replace(spec.settings, precision=automatic_precision(device)))


def automatic_precision(device: torch.device) -> str:
    """Return the precision that `auto` stands for. All ranks get the same answer."""
    if device.type != "cuda":
        return "fp32"
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    lacking = torch.tensor(int(not has_bf16), device=device)
    dist.all_reduce(lacking)
    return "fp16" if lacking else "bf16"


def asks_for_graphs(settings: Settings, device: torch.device) -> bool:
    return settings.cuda_graphs and device.type == "cuda"


class Stepper:
    def __init__(
        self,
        state: TrainingState,
        settings: Settings,
        objective: Objective,
        feeder: BatchSource,
        note: Callable[[str], None],
    ) -> None:
        self._state, self._settings, self._feeder = state, settings, feeder
        self._strategy, self._objective = state.strategy, objective
        channels_last = has_channels_last(state.strategy.model)
        self._preprocess = partial(feeder.preprocess, channels_last=channels_last)
        # Summed on the device, so that no step waits for the host.
        self.loss = torch.zeros((), device=state.device)
        self.loss_terms = self.tokens = 0
        self._graphs: CudaGraphs | None = None
        if asks_for_graphs(settings, state.device):
            self._graphs = CudaGraphs(state.strategy.model, note, feeder.has_many_shapes)
            reason = state.strategy.why_no_graphs or state.optimizer.why_no_graphs
            if reason := reason or feeder.why_no_graphs:
                self._graphs.turn_off(reason)
        self._run: Callable[..., None] = self._graphs.run if self._graphs else _call

    def take(self, step: Step, batches: Iterator[Batch], lr: float) -> None:
        self._state.optimizer.set_lr(lr)
        work = self._feeder.work_of(step, batches, self._strategy.ranks_agree)
        self.loss_terms += work.terms
        self.tokens += work.tokens
        if self._feeder.has_many_shapes and self._graphs and self._graphs.is_on:
            self._replay_pass_by_pass(work)
            return
        for index, (x, y) in enumerate(work.passes):
            is_last = index == work.length - 1
            self._run(self._learn, x, y, weight=work.weight, first=not index, last=is_last)
        if self._strategy.exchanges_after_backward:
            # Between two graphs, since ranks do not all capture at the same step.
            self._strategy.after_backward()
            self._run(self._update)

    def make_room(self) -> None:
        """Free GPU memory for other work between two steps."""
        if self._graphs:
            self._graphs.make_room()

    def close(self) -> None:
        """Free the memory that only training needs."""
        if self._graphs:
            self._graphs.release()
        self._strategy.clear_gradients()

    def _replay_pass_by_pass(self, work: Work) -> None:
        """Take a step with graphs that depend on nothing but the shape of a pass."""
        weight = self.loss.new_ones(()) * work.weight
        self._run(self._strategy.clear_gradients, in_place=True)
        for each in work.passes:
            x, y = self._feeder.in_fixed_shape(*each)
            self._run(self._add_gradients, y, weight, type(x), *x)
        self._strategy.after_backward()
        self._run(self._update)

    def _add_gradients(self, y: Tensor, weight: Tensor, kind: type, *fields: Any) -> None:
        self._learn(kind(*fields), y, weight=weight, first=False, last=False)

    def _learn(self, x: Any, y: Tensor, *, weight: float | Tensor, first: bool, last: bool) -> None:
        state, strategy = self._state, self._strategy
        half = HALF_TYPES.get(self._settings.precision)
        if first:
            # The graphs of one step's batches add to gradients that stay where they are.
            is_shared = self._graphs and self._graphs.is_on and self._settings.accumulate > 1
            strategy.clear_gradients(in_place=bool(is_shared))
        x = self._preprocess(x)
        with strategy.backward_context(last):
            with torch.autocast(state.device.type, half) if half else nullcontext():
                logits = logits_of(strategy.forward(x))
                real = logits if len(logits) == len(y) else logits[: len(y)]
                loss = self._objective.loss(real, y)
            scale = state.optimizer.loss_scale
            (loss * weight * scale.value if scale else loss * weight).backward()
        self.loss += loss.detach()
        if last and not strategy.exchanges_after_backward:
            self._update()

    def _update(self) -> None:
        self._state.optimizer.step()


def _call(function: Callable[..., None], *arguments: Any, **options: Any) -> None:
    function(*arguments, **options)
