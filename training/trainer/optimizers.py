"""Implements the optimizer and the learning-rate schedule."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from ..formats.spec import Settings
from .models import is_dense, is_sharded, own_part

_ADAM = {"amsgrad": False, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
_ADAMW_DECAY = 0.01
_FIRST_SCALE, _GROWTH_STEPS = 2.0**16, 2000


class LossScale:
    """The factor that keeps small fp16 gradients from rounding to zero.

    It follows torch's GradScaler, which reaches a fused optimizer only through private attributes.
    It stays on the device, so that no step waits for the host.
    """

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), _FIRST_SCALE, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int64, device=device)

    def update(self, has_overflowed: Tensor) -> None:
        """Halve the scale after an overflow, and double it after many steps with none."""
        grows = self._good_steps.add_(1).mul_(~has_overflowed) >= _GROWTH_STEPS
        self.value.mul_(1 + grows - has_overflowed / 2)
        self._good_steps.mul_(~grows)

    def dump(self) -> dict[str, float]:
        return {"scale": self.value.item(), "_growth_tracker": self._good_steps.item()}

    def load(self, saved: dict[str, float]) -> None:
        self.value.fill_(saved["scale"])
        self._good_steps.fill_(saved["_growth_tracker"])


class Optimizer:
    """Clips the gradients, and applies torch's SGD, Adam or AdamW through its functional form.

    torch's classes import its compiler, which would take 0.7 times as long again as torch itself.
    """

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._options = dict(settings.optimizer)
        self._name = self._options.pop("name")
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        self._is_sharded = any(map(is_sharded, self._parameters))
        self._clip_norm, device = settings.clip_norm, self._parameters[0].device
        self.loss_scale = LossScale(device) if settings.precision == "fp16" else None
        # The fused kernels assume that a parameter and its gradient are laid out alike.
        self._fused = all(each.is_floating_point() and is_dense(each) for each in self._parameters)
        self.why_no_graphs = None if self._fused else "the fused optimizers cannot take this model"
        # A CUDA graph would keep the first value of a number, but reads a tensor anew.
        self._lr: Any = settings.lr
        if self._fused and self._parameters[0].is_cuda:
            self._lr = torch.full((), settings.lr, device=device)
        self.state = [self._first_state(each) for each in self._parameters]

    def set_lr(self, lr: float) -> None:
        self._lr = self._lr.fill_(lr) if isinstance(self._lr, Tensor) else lr

    @torch.no_grad()
    def step(self) -> None:
        if self._clip_norm is not None and not self.loss_scale:
            nn.utils.clip_grad_norm_(self._parameters, self._clip_norm)
        used = [at for at, each in enumerate(self._parameters) if each.grad is not None]
        parameters: list[Tensor] = [self._parameters[at] for at in used]
        gradients: list[Any] = [each.grad for each in parameters]
        state = [[self.state[at][part] for at in used] for part in range(len(self.state[0]))]
        if self._is_sharded:
            parameters, gradients, *state = (
                [*map(own_part, tensors)] for tensors in (parameters, gradients, *state)
            )
        options: dict[str, Any] = {
            "lr": self._lr,
            "fused": self._fused or None,
            "maximize": False,
            "weight_decay": _ADAMW_DECAY if self._name == "adamw" else 0,
        }
        if self.loss_scale:
            divisor, has_overflowed = self._unscaling(gradients, self.loss_scale.value)
            self.loss_scale.update(has_overflowed)
            if self._fused:
                options |= {"grad_scale": divisor, "found_inf": has_overflowed.float()}
            elif has_overflowed:
                return
            else:
                gradients = [each / divisor for each in gradients]
        if self._name == "sgd":
            momenta: list[Any] = state[0] if state else [None] * len(used)
            options |= {"dampening": 0, "nesterov": False}
            sgd(parameters, gradients, momenta, **options | self._options)
        else:
            update: Any = adam if self._name == "adam" else adamw
            options |= _ADAM | {"has_complex": any(each.is_complex() for each in parameters)}
            means, squares, steps = state
            update(parameters, gradients, means, squares, [], steps, **options | self._options)

    @torch.no_grad()
    def load(self, saved: list[list[Tensor | None]]) -> None:
        for own, given in zip(self.state, saved, strict=True):
            for tensor, value in zip(own, given, strict=True):
                if value is not None:
                    tensor.copy_(value)

    def _unscaling(self, gradients: list[Tensor], scale: Tensor) -> tuple[Tensor, Tensor]:
        """Return the divisor that unscales and clips the gradients, and whether any is infinite."""
        norm = nn.utils.get_total_norm(gradients).float()
        if self._is_sharded:
            dist.all_reduce(norm.square_())
            norm.sqrt_()
        return torch.maximum(scale, norm / (self._clip_norm or math.inf)), ~norm.isfinite()

    def _first_state(self, parameter: Tensor) -> list[Tensor]:
        if self._name == "sgd":
            return [torch.zeros_like(parameter)] if self._options["momentum"] else []
        steps = torch.zeros((), device=parameter.device if self._fused else "cpu")
        return [torch.zeros_like(parameter), torch.zeros_like(parameter), steps]


def learning_rate(settings: Settings, step: int, epochs_done: float) -> float:
    """Return the rate for this position, which is the same after a resume on any ranks."""
    schedule = settings.lr_schedule
    fraction = fraction_done(settings, step, epochs_done)
    if schedule["name"] == "cosine":
        factor = (1 + math.cos(math.pi * fraction)) / 2
    elif schedule["name"] == "linear":
        factor = 1 - fraction
    elif schedule["name"] == "step":
        factor = schedule["gamma"] ** int(epochs_done // schedule["every_epochs"])
    else:
        factor = 1
    warmup: float = min(1, (step + 1) / max(schedule["warmup_steps"], 1))
    return settings.lr * factor * warmup


def fraction_done(settings: Settings, step: int, epochs_done: float) -> float:
    by_steps = step / settings.max_steps if settings.max_steps else 0
    return max(epochs_done / settings.epochs, by_steps)
