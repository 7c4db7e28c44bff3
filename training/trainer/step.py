"""Takes one optimizer step: the forward and backward passes, the exchange and the update."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..formats.spec import Settings
from ..tasks.objective import Objective
from .batches import Batch
from .graphs import CudaGraphs
from .models import logits_of
from .order import Step
from .state import TrainingState

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def automatic_precision(device: torch.device) -> str:
    """Return the precision that `auto` stands for. All ranks get the same answer."""
    if device.type != "cuda":
        return "fp32"
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    lacking = torch.tensor(int(not has_bf16), device=device)
    dist.all_reduce(lacking)
    return "fp16" if lacking else "bf16"


class Stepper:
    def __init__(
        self,
        state: TrainingState,
        settings: Settings,
        objective: Objective,
        preprocess: Callable[[Tensor], Tensor],
        note: Callable[[str], None],
    ) -> None:
        self._state, self._settings, self._preprocess = state, settings, preprocess
        self._strategy, self._ranks = state.strategy, dist.get_world_size()
        self._objective = objective
        # Summed on the device, so that no step waits for the host.
        self.loss = torch.zeros((), device=state.device)
        self.loss_samples = 0
        self._graphs: CudaGraphs | None = None
        if state.device.type == "cuda" and settings.cuda_graphs:
            self._graphs = CudaGraphs(state.strategy.model, note)
            if reason := state.strategy.why_no_graphs or state.optimizer.why_no_graphs:
                self._graphs.turn_off(reason)
        self._run: Callable[..., None] = self._graphs.run if self._graphs else _call

    def take(self, step: Step, batches: Iterator[Batch], lr: float) -> None:
        self._state.optimizer.set_lr(lr)
        count = len(step.batches)
        # The mean over ranks is then the mean over samples, however uneven the batches.
        weight = self._ranks / step.samples
        for index in range(count):
            x, y = next(batches)
            self._run(self._learn, x, y, weight=weight, first=not index, last=index == count - 1)
            self.loss_samples += len(y)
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

    def _learn(self, x: Tensor, y: Tensor, *, weight: float, first: bool, last: bool) -> None:
        state, strategy = self._state, self._strategy
        half = _HALF_TYPES.get(self._settings.precision)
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


def _call(function: Callable[..., None], *tensors: Tensor, **options: Any) -> None:
    function(*tensors, **options)
