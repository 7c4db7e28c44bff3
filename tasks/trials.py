"""Runs a sweep's trials, several at once, on warm machines and within one budget."""

from __future__ import annotations

import contextvars
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from gpuflow.core import clock
from gpuflow.core.errors import GpuflowError, MayBeRunning, describe
from gpuflow.core.job.grid import spelled
from gpuflow.core.job.schema import Job, overridden
from gpuflow.core.progress import Output, announce, listening, note
from gpuflow.core.run.log import LineWriter
from gpuflow.core.run.record import RunRecord
from gpuflow.core.run.run import Options
from gpuflow.core.run.sweeps import SweepRecord, save_sweep
from gpuflow.core.store import Store, require_writable
from gpuflow.core.units import dollars
from gpuflow.data.bundle import store_bundle
from gpuflow.infra.lifecycle.reaper import end_idle_cluster_of
from gpuflow.infra.targets.preflight import check_targets, why_not_warm
from gpuflow.tasks.prepare import Prepared, prepare
from gpuflow.tasks.teardown import uninterrupted

# What the machines wait for the next trial, if this process is killed in between.
WARM_SECONDS = 600


@dataclass
class Trial:
    number: int
    settings: dict[str, Any]
    # Set once it is prepared.
    record: RunRecord | None = None
    error: BaseException | None = None
    # The most that it may cost.
    allowed: float = 0

    def __str__(self) -> str:
        values = ", ".join(f"{name}={spelled(value)}" for name, value in self.settings.items())
        return f"Trial {self.number} ({values})"


@dataclass
class Trials:
    sweep: SweepRecord
    store: Store
    all: list[Trial]
    # The job of each trial that is yet to run, by its number.
    jobs: dict[int, Job] = field(default_factory=dict)
    is_interrupted: threading.Event = field(default_factory=threading.Event)
    # Why machines may still be running.
    doubts: list[str] = field(default_factory=list)
    # For the machines' time between trials.
    idle_cost: float = 0

    def __post_init__(self) -> None:
        self._waiting, self._running = deque(self.all), dict[int, threading.Thread]()
        self._ended = SimpleQueue[Trial]()
        # Finished trials whose machines may be idle, and the time up to which that is counted.
        self._idle: list[tuple[RunRecord, float]] = []

    def run_all(
        self,
        run: Callable[[Prepared, Options], object],
        parallel: int,
        on_end: Callable[[Trial], None],
    ) -> None:
        """Have `run` carry each out. However this ends, no trial runs on and no machine idles."""
        self._run = run
        require_writable(self.store)
        # Every trial gets the code as it is now, whatever is edited meanwhile.
        bundle = store_bundle(self.jobs[1], self.store)
        note(f"The sweep is {self.sweep.sweep_id}")
        try:
            while self._waiting or self._running:
                free = min(parallel - len(self._running), len(self._waiting))
                # A trial that ends may leave money for the next.
                if free and (not self._running or self._can_afford(self._waiting[0], free)):
                    self._start(self._waiting.popleft(), bundle, free)
                else:
                    on_end(self._finish(self._ended.get()))
                self._end_idle(
                    keep_for=self.jobs[self._waiting[0].number] if self._waiting else None
                )
        except BaseException:
            with uninterrupted():
                self.is_interrupted.set()
                for number in list(self._running):
                    self._finish(self.all[number - 1])
                self._end_idle(keep_for=None)
            raise

    @property
    def cost(self) -> float | None:
        costs = [each.record.cost_so_far() for each in self.all if each.record]
        return None if None in costs else round(sum(filter(None, costs)) + self.idle_cost, 4)

    def _start(self, trial: Trial, bundle: str, free_slots: int) -> None:
        has_heir = len(self._waiting) >= free_slots and not why_not_warm(self.jobs[trial.number])
        options = Options(warm_seconds=WARM_SECONDS * has_heir, is_interrupted=self.is_interrupted)
        try:
            # Here, where Ctrl-C reaches it, and one at a time, so that all use the same shards.
            prepared = prepare(
                self.jobs[trial.number],
                self._share(trial, free_slots),
                False,
                False,
                bundle,
                options,
            )
        except GpuflowError as error:
            if trial.number == 1:
                raise
            trial.error = error
            return note(f"{trial} is not started: {error}")
        prepared.record.sweep = self.sweep.sweep_id
        self.sweep.trials[trial.number - 1].run_id = prepared.record.run_id
        save_sweep(self.store, self.sweep)
        note(f"{trial} is {prepared.record.run_id}")
        # To the sweep's listeners, a trial's lines are like a program's output.
        outer = contextvars.copy_context()
        lines = LineWriter(
            lambda line: outer.copy().run(announce, Output(f"trial {trial.number}", line))
        )

        def work() -> None:
            try:
                with listening(lines, alone=True):
                    self._run(prepared, options)
            except BaseException as error:
                trial.error = error
            finally:
                self._ended.put(trial)

        thread = threading.Thread(
            target=outer.copy().run, args=[work], name=f"trial-{trial.number}"
        )
        # Otherwise an interrupt could leave a trial that is listed and never started.
        with uninterrupted():
            trial.record, self._running[trial.number] = prepared.record, thread
            thread.start()

    def _can_afford(self, trial: Trial, free_slots: int) -> bool:
        try:
            check_targets(overridden(self.jobs[trial.number], self._share(trial, free_slots)))
        except GpuflowError:
            return False
        return True

    def _share(self, trial: Trial, free_slots: int) -> dict[str, Any]:
        """Return a trial's share of the budget that running trials have not been given."""
        if (most := self.jobs[trial.number].limits.max_cost) is None:
            return {}
        self._count_idle_time()
        spent = (
            each.allowed if each.number in self._running else each.record.cost_so_far() or 0
            for each in self.all
            if each.record
        )
        if (left := most - sum(spent) - self.idle_cost) <= 0:
            raise GpuflowError(f"The sweep's limits.max_cost ({dollars(most)}) is used up")
        trial.allowed = left / free_slots
        return {"limits.max_cost": trial.allowed}

    def _finish(self, trial: Trial) -> Trial:
        self._running[trial.number].join()
        assert trial.record is not None
        if trial.record.warm_until:
            self._idle.append((trial.record, trial.record.rentals[-1].ended_at or clock.now()))
        if isinstance(trial.error, MayBeRunning):
            self.doubts.append(str(trial.error))
        del self._running[trial.number]
        return trial

    def _count_idle_time(self) -> None:
        """Add the cost of idle machines, up to now or to when another trial took them."""
        idle, self._idle = self._idle, []
        for record, since in idle:
            later = (each.record for each in self.all if each.record and each.record is not record)
            taken = (r.began_at for o in later if o.cluster == record.cluster for r in o.rentals)
            until = min((at for at in taken if at >= record.rentals[-1].began_at), default=None)
            seconds = max(0, (until or clock.now()) - since)
            self.idle_cost += (record.rentals[-1].hourly_cost or 0) * seconds / 3600
            self._idle += [] if until else [(record, clock.now())]

    def _end_idle(self, keep_for: Job | None) -> None:
        """End the idle machines that neither the next trial nor a starting one can use."""
        self._count_idle_time()
        starting = [self.all[n - 1] for n in self._running]
        jobs = [
            self.jobs[each.number] for each in starting if each.record and not each.record.rentals
        ]
        wanted = [job.targets() for job in (*jobs, keep_for) if job]
        for entry in list(self._idle):
            own = next(self.jobs[each.number] for each in self.all if each.record is entry[0])
            if own.targets() not in wanted:
                try:
                    end_idle_cluster_of(self.store, entry[0])
                except GpuflowError as error:
                    self.doubts.append(describe(error))
                self._count_idle_time()
                self._idle = [each for each in self._idle if each[0] is not entry[0]]
