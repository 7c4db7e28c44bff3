"""Scores the model after each epoch, keeps its best weights, and says when to stop."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist

from ..formats.events import Journal
from ..tasks.base import Task
from ..tasks.objective import Objective, summed
from .feeding import BatchSource
from .scoring import answers_of
from .state import TrainingState


class Validator:
    """Validates after each epoch. It decides from the training state alone, so a resume agrees."""

    def __init__(
        self,
        state: TrainingState,
        feeder: BatchSource,
        task: Task,
        objective: Objective,
        early_stop: dict[str, Any] | None,
        journal: Journal,
    ) -> None:
        self._state, self._feeder, self._objective = state, feeder, objective
        self._task, self._early_stop, self._journal = task, early_stop, journal

    @property
    def is_current(self) -> bool:
        rounds = self._state.tally.validations
        return bool(rounds) and rounds[-1]["step"] == self._state.tally.step

    @property
    def best_epoch(self) -> int | None:
        """Return the first of the best epochs, counted from 1."""
        if not self._early_stop or not self._state.tally.validations:
            return None
        metric = self._early_stop["metric"]
        sign = 1 if metric in ("loss", *self._task.errors) else -1
        values = [sign * each[metric] for each in self._state.tally.validations]
        values = [math.inf if math.isnan(value) else value for value in values]
        return 1 + values.index(min(values))

    @property
    def is_out_of_patience(self) -> bool:
        if not self._early_stop or not (best := self.best_epoch):
            return False
        return bool(len(self._state.tally.validations) - best >= self._early_stop["patience"])

    def validate(self) -> None:
        state, step = self._state, self._state.tally.step
        state.strategy.agree(step)
        # Its few batches do not repay a search for the best kernels.
        searches, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
        answers = answers_of(
            state.strategy.model, self._feeder, self._objective, self._journal, True
        )
        torch.backends.cudnn.benchmark = searches
        state.strategy.model.train()
        loss = summed(answers.loss).item() / self._feeder.samples.in_split
        scores = {"loss": loss, **self._task.metrics_of(self._objective.totals(answers))}
        if self._early_stop and self._early_stop["metric"] not in scores:
            raise SystemExit(
                f"train.early_stop: {self._early_stop['metric']} cannot be computed, as the "
                "validation samples are all of one class, or too many. Name another metric."
            )
        state.tally.validations.append({"step": step, **scores})
        if self.best_epoch == len(state.tally.validations):
            state.keep_as_best()
        if dist.get_rank() == 0:
            points = {f"val_{k}": [(step, v)] for k, v in scores.items() if math.isfinite(v)}
            self._journal.write("curves", curves=points)

    def restore_best(self) -> None:
        if not self._early_stop or not (best := self.best_epoch):
            return
        rounds, metric = self._state.tally.validations, self._early_stop["metric"]
        self._state.return_to_best()
        if dist.get_rank() == 0:
            stopped = (
                f"Stopped early, after epoch {len(rounds)}. " if self.is_out_of_patience else ""
            )
            self._journal.note(
                f"{stopped}The model has the weights of epoch {best}, whose validation {metric} "
                f"of {rounds[best - 1][metric]:.4g} was the best"
            )
