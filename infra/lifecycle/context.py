"""A run together with the cluster that it has borrowed: what the stages work on."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn, TypeVar

from gpuflow.core.concurrency import BackgroundLoop, alongside, to_the_end
from gpuflow.core.errors import BadInput, MustEnd, TryAgain
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import ClusterRecord, cluster_of
from gpuflow.core.run.run import Run
from gpuflow.infra.attempts.follow import LimitReached
from gpuflow.infra.attempts.launch import launch_for
from gpuflow.infra.lifecycle.cluster import Cluster
from gpuflow.training.formats.launch import LAUNCH, LONGEST_OUTAGE_SECONDS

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
            _adopt_old_attempt(run, record)
        self._loop = BackgroundLoop()

    @cached_property
    def secrets(self) -> dict[str, str]:
        """Looked up late, since merely following a run needs none."""
        return self._find_secrets()

    @property
    def cluster(self) -> Cluster:
        assert self.borrowed is not None
        return self.borrowed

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
        """For teardown, which only a new owner may cut short."""
        return self._loop.wait(work, check=self.run.lease.raise_if_lost)

    def join_if(self, *states: str) -> bool:
        """Follow training that has gone on with no controller, if it is in one of these states."""
        if self.borrowed is None:
            return False
        outlook = self.wait_regardless(self.borrowed.outlook())
        if outlook.state not in states:
            return False
        self.borrowed.join()
        self.has_had_nodes = True
        if outlook.state != "running" and (rental := self.run.record.open_rental):
            rental.ended_at = min(outlook.billed_until or math.inf, time.time())
        return True

    def wait_for_store(self) -> bool:
        """Within the run's limits. Returns whether it was away."""
        began, was_away = time.time(), False
        while True:
            try:
                self.run.lease.confirm()
            except TryAgain as error:
                if time.time() - began > LONGEST_OUTAGE_SECONDS:
                    raise MustEnd(f"{error}\nIt has been away for a day") from None
                if not was_away:
                    note(f"{error}\nWaiting for the store. Training goes on meanwhile")
            else:
                return was_away
            was_away = True
            self.wait(asyncio.sleep(self.run.store.poll_seconds))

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
                await to_the_end(self.run.save)
            if self.borrowed and self.borrowed.nodes:
                await self.borrowed.target.raise_if_node_lost(after_failure=False)


def _adopt_old_attempt(run: Run, cluster: ClusterRecord) -> None:
    """Release 210f0af stored no launch for machines, and salvaging their saves needs one."""
    attempt = cluster.attempt
    if attempt is None or attempt.number <= run.record.attempts:
        return
    run.record.attempts = attempt.number
    if attempt.addresses and attempt.purpose == "train":
        gpus = {name: len(cluster.setups[name].gpus) for name in attempt.addresses}
        try:
            launch = launch_for(run, attempt.number, "train", gpus)
        except BadInput as error:
            note(f"The last saves on the nodes cannot be stored. {error}")
        else:
            run.store.write(f"{launch.keys.attempt}/{LAUNCH}", launch.dump())
