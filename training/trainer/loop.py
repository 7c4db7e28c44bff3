"""Runs the training loop."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import tee
from pathlib import Path

import torch
import torch.distributed as dist

from ..formats.events import Journal
from ..formats.spec import Settings
from ..tasks.objective import Objective, summed
from .batches import Batch
from .checkpointing import Checkpointer
from .feeding import BatchSource
from .models import own_part
from .optimizers import fraction_done, learning_rate
from .order import EpochPlan, Position, Step
from .state import TrainingState
from .step import Stepper
from .validation import Validator

_REPORT_SECONDS = 0.5
_FIRST_REPORTED_STEP = 4


class DivergedError(Exception):
    pass


class TrainingLoop:
    def __init__(
        self,
        state: TrainingState,
        settings: Settings,
        feeder: BatchSource,
        bounds: list[int],
        attempt: Path,
        checkpointer: Checkpointer,
        objective: Objective,
        validator: Validator | None,
    ) -> None:
        self._state, self._settings, self._feeder, self._bounds = state, settings, feeder, bounds
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._journal = Journal(attempt)
        self._checkpointer, self._validator = checkpointer, validator
        self._stepper = Stepper(state, settings, objective, feeder, self._note)
        self._epochs_done = 0.0
        self._reported_step = state.tally.step
        self._reported_time = time.monotonic()

    def run(self) -> None:
        tally, validator = self._state.tally, self._validator
        self._state.strategy.model.train()
        # The clock starts once every rank is ready.
        dist.barrier()
        self._reported_time = time.monotonic()
        plans, ahead = tee(self._plans())
        wanted = (
            (ids, f"{self._settings.seed}/{plan.epoch}")
            for plan in ahead
            for step in plan
            for ids in step.batches
        )
        with closing(self._feeder.fetch(wanted)) as batches:
            for plan in plans:
                if self._out_of_steps() or (validator and validator.is_out_of_patience):
                    break
                self._run_epoch(plan, batches)
                self._validate()
            # A resume may have begun after the last step.
            self._validate()
            self._save()
        self._stepper.close()
        if validator:
            validator.restore_best()
        else:
            self._state.strategy.agree(tally.step)

    def _validate(self) -> None:
        if self._validator and not self._validator.is_current:
            self._report()
            self._stepper.make_room()
            self._validator.validate()
            # Its time is no part of the training speed.
            self._reported_time = time.monotonic()

    def _plans(self) -> Iterator[EpochPlan]:
        settings, start = self._settings, self._state.tally.position
        sizes = settings.batch_size, settings.accumulate
        in_lockstep = self._state.strategy.is_sharded
        for epoch in range(start.epoch, settings.epochs):
            position = start if epoch == start.epoch else Position(epoch)
            yield EpochPlan(position, self._bounds, self._rank, settings.seed, *sizes, in_lockstep)

    def _out_of_steps(self) -> bool:
        return self._state.tally.step >= (self._settings.max_steps or math.inf)

    def _run_epoch(self, plan: EpochPlan, batches: Iterator[Batch]) -> None:
        tally = self._state.tally
        position = tally.position
        for step in plan:
            self._epochs_done = position.epoch + step.samples_before / self._bounds[-1]
            self._take_step(step, batches)
            self._epochs_done += step.samples / self._bounds[-1]
            tally.samples += step.samples
            position.advance(self._bounds, plan.per_rank)
            if self._checkpointer.is_due():
                self._save()
            elif self._is_report_due():
                self._report()
            if self._out_of_steps():
                return
        tally.position = Position(position.epoch + 1)

    def _take_step(self, step: Step, batches: Iterator[Batch]) -> None:
        tally = self._state.tally
        lr = learning_rate(self._settings, tally.step, self._epochs_done)
        self._stepper.take(step, batches, lr)
        tally.step += 1
        self._state.strategy.after_step(tally.step)

    def _save(self) -> None:
        self._report()
        tokens, self._stepper.tokens = self._stepper.tokens, 0
        self._state.tally.tokens += int(summed(torch.tensor(tokens, device=self._state.device)))
        # A diverged model must not push the last good checkpoint out of the store.
        parameters = (p for p in self._state.strategy.model.parameters() if p.requires_grad)
        if not torch.stack([own_part(each).isfinite().all() for each in parameters]).all():
            raise DivergedError(self._diverged("the weights are", self._state.tally.step))
        self._checkpointer.save()

    def _is_report_due(self) -> bool:
        step = self._state.tally.step
        # The loss falls fastest at first, so the curve also gets a point at each doubling.
        is_early_point = step >= _FIRST_REPORTED_STEP and step.bit_count() == 1
        return is_early_point or time.monotonic() - self._reported_time >= _REPORT_SECONDS

    def _report(self) -> None:
        tally = self._state.tally
        if tally.step == self._reported_step:
            return
        loss = self._stepper.loss.item() / max(self._stepper.loss_terms, 1)
        if not math.isfinite(loss):
            raise DivergedError(self._diverged("the loss is", tally.step))
        now = time.monotonic()
        tally.seconds += now - self._reported_time
        if self._rank == 0:
            self._journal.write(
                "progress",
                step=tally.step,
                epoch=min(tally.position.epoch + 1, self._settings.epochs),
                epochs=self._settings.epochs,
                fraction=min(1, fraction_done(self._settings, tally.step, self._epochs_done)),
                loss=loss,
                seconds=tally.seconds,
                samples_per_second=tally.samples / tally.seconds,
            )
        self._stepper.loss.zero_()
        self._stepper.loss_terms, self._reported_step, self._reported_time = 0, tally.step, now

    def _note(self, text: str) -> None:
        if self._rank == 0:
            self._journal.note(text)

    def _diverged(self, subject: str, step: int) -> str:
        return (
            f"{subject} not finite by step {step}. "
            f"Lower train.lr (now {self._settings.lr:g}) or set train.clip_norm."
        )
