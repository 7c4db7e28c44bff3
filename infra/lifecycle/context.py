"""Pairs a run with the cluster that it has borrowed, for the stages to work on."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn, TypeVar

from gpuflow.core import clock
from gpuflow.core.concurrency import alongside, to_thread_shielded
from gpuflow.core.errors import GpuflowError, MustEnd, Superseded, TryAgain
from gpuflow.core.progress import note
from gpuflow.core.registry.versions import Version
from gpuflow.core.run.cluster import Attempt, ClusterRecord, cluster_of
from gpuflow.core.run.run import Run
from gpuflow.infra.attempts.champion import score_champion, score_champion_here
from gpuflow.infra.attempts.follow import LimitReached
from gpuflow.infra.lifecycle.cluster import Cluster
from gpuflow.infra.remote.node import Node
from gpuflow.training.formats.launch import LONGEST_OUTAGE_SECONDS

_Result = TypeVar("_Result")
_WATCH_SECONDS = 30.0


class RunContext:
    def __init__(self, run: Run, find_secrets: Callable[[], dict[str, str]] = dict) -> None:
        self.run, self._find_secrets = run, find_secrets
        # None until the run provisions, and after its teardown.
        self.borrowed: Cluster | None = None
        self.has_had_nodes = False
        if record := cluster_of(run.store, run.record):
            self.borrow(record)
            run.warm_seconds = record.warmth.seconds if record.warmth else 0
        self._loop = clock.current().new_loop()

    @cached_property
    def secrets(self) -> dict[str, str]:
        """Return the job's secrets. They are looked up late, as following a run needs none."""
        return self._find_secrets()

    @property
    def cluster(self) -> Cluster:
        assert self.borrowed is not None
        return self.borrowed

    @property
    def nodes(self) -> list[Node]:
        return self.borrowed.nodes if self.borrowed else []

    @property
    def attempt(self) -> Attempt | None:
        return self.borrowed.record.attempt if self.borrowed else None

    def borrow(self, record: ClusterRecord) -> None:
        def show_job() -> None:
            shown = self.run.record
            if (shown.job_id, shown.links) != (record.job_id, record.links):
                shown.job_id, shown.links = record.job_id, dict(record.links)
                self.run.save()

        self._disconnect()
        self.borrowed = Cluster(record, self.run.store, self.run.lease, show_job)

    def wait(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Do a stage's work, which ends early if a node, the lease or the budget is lost."""

        def check() -> None:
            if self.run.is_interrupted.is_set():
                raise KeyboardInterrupt
            self.run.lease.raise_if_lost()
            self.run.budget.raise_if_over()

        try:
            return self._loop.wait(alongside(work, self._watch_nodes()), check)
        except LimitReached:
            raise self.run.budget.reached() from None

    def wait_regardless(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Wait for work past the run's limits, as for teardown. Only a new owner cuts it short."""
        return self._loop.wait(work, check=self.run.lease.raise_if_lost)

    def join_if(self, *states: str) -> bool:
        """Follow training that has gone on with no controller, if it is in one of these states."""
        if self.borrowed is None:
            return False
        status = self.wait_regardless(self.borrowed.probe())
        if status.phase not in states:
            return False
        self.borrowed.join()
        self.has_had_nodes = True
        if status.phase != "running" and (rental := self.run.record.open_rental):
            rental.ended_at = min(status.billed_until or math.inf, clock.now())
        return True

    def wait_for_store(self) -> bool:
        """Wait out a store outage, within the run's limits. Return whether there was one."""
        began, was_away = clock.now(), False
        while True:
            try:
                self.run.lease.confirm()
            except TryAgain as error:
                if clock.now() - began > LONGEST_OUTAGE_SECONDS:
                    raise MustEnd(f"{error}\nIt has been away for a day") from None
                if not was_away:
                    note(f"{error}\nWaiting for the store. Training goes on meanwhile")
            else:
                return was_away
            was_away = True
            self.wait(asyncio.sleep(self.run.store.poll_seconds))

    def score_champion(self, champion: Version) -> dict[str, Any]:
        """Score a champion that was promoted while the run trained, on its nodes if it has any."""
        scoring = f"Scoring the new champion, version {champion.version}, on"
        if self.nodes:
            note(f"{scoring} the nodes")
            gpus, follower = self.cluster.target.gpus_by_node(), self.cluster.follower
            return self.wait(score_champion(self.run, champion, follower, gpus, self.secrets))
        note(f"{scoring} this machine, as the job has ended")
        try:
            return self.wait(score_champion_here(self.run, champion))
        except (Superseded, MustEnd, TryAgain):
            raise
        except GpuflowError as error:
            return {"problem": str(error)}

    def close(self) -> None:
        self._loop.close(last=self._disconnect)

    def _disconnect(self) -> None:
        if self.borrowed:
            self.borrowed.target.close()

    async def _watch_nodes(self) -> NoReturn:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            # So that `gpuflow show` has the curves so far.
            with suppress(TryAgain, OSError):
                await to_thread_shielded(self.run.save)
            if self.nodes:
                await self.cluster.target.raise_if_node_lost(after_failure=False)
