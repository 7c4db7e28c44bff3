"""The optimizer and the learning-rate schedule."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from ..formats.spec import Settings
from .models import is_dense, is_sharded, own_part

_ADAM = {"amsgrad": False, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
_ADAMW_DECAY = 0.01


class Optimizer:
    """torch's SGD, Adam or AdamW, through their functional forms.

    torch's classes import its compiler, which takes 0.7 times as long again as importing torch.
    The attributes here are those by which GradScaler knows an optimizer.
    """

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._options = dict(settings.optimizer)
        self._name = self._options.pop("name")
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        self._is_sharded = any(map(is_sharded, self._parameters))
        self.param_groups = [{"params": self._parameters}]
        # The fused kernels assume that a parameter and its gradient are laid out alike.
        self._fused = all(each.is_floating_point() and is_dense(each) for each in self._parameters)
        self._step_supports_amp_scaling = self._fused
        self.why_no_graphs = None if self._fused else "the fused optimizers cannot take this model"
        # A CUDA graph would keep the first value of a number, but reads a tensor anew.
        self._lr: Any = settings.lr
        if self._fused and self._parameters[0].is_cuda:
            self._lr = torch.full((), settings.lr, device=self._parameters[0].device)
        self.state = [self._first_state(each) for each in self._parameters]

    def set_lr(self, lr: float) -> None:
        self._lr = self._lr.fill_(lr) if isinstance(self._lr, Tensor) else lr

    @torch.no_grad()
    def step(self) -> None:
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
            "grad_scale": getattr(self, "grad_scale", None),
            "found_inf": getattr(self, "found_inf", None),
            "maximize": False,
            "weight_decay": _ADAMW_DECAY if self._name == "adamw" else 0,
        }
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

    def _first_state(self, parameter: Tensor) -> list[Tensor]:
        if self._name == "sgd":
            return [torch.zeros_like(parameter)] if self._options["momentum"] else []
        steps = torch.zeros((), device=parameter.device if self._fused else "cpu")
        return [torch.zeros_like(parameter), torch.zeros_like(parameter), steps]


def learning_rate(settings: Settings, step: int, epochs_done: float) -> float:
    """A function of the position alone, so it holds across resumes on any number of ranks."""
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
