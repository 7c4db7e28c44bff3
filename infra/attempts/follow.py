"""Starts or joins an attempt on any target, shows what it does, and raises why it has failed."""

from __future__ import annotations

import asyncio
import math
from collections import Counter, defaultdict, deque
from contextlib import suppress
from typing import Literal

from gpuflow.core import clock
from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.errors import GpuflowError, MustEnd, Superseded, TryAgain, describe
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import Attempt, ClusterRecord
from gpuflow.core.store import Store
from gpuflow.infra.attempts.printer import EventPrinter
from gpuflow.infra.attempts.read_access import with_read_access
from gpuflow.infra.remote.node import BULK_SECONDS
from gpuflow.infra.targets.base import PermanentError, Status, Target
from gpuflow.infra.targets.custody import Holdings, HoldsOnlyCopy, require_expendable
from gpuflow.training.formats.events import PAUSED, Event, Milestone
from gpuflow.training.formats.launch import LAUNCH, Launch

# The end of a rental is needed for teardown.
_TEARDOWN_SECONDS = 300
_OUTAGE_POLL_SECONDS = 2.0


class LimitReached(MustEnd):
    """The runners have stopped at the time that their launch gave them."""


class Paused(TryAgain):
    """Training has saved and stopped, as it was asked to, so that more nodes can join."""


class ShardsDamaged(TryAgain):
    def __init__(self, text: str, names: list[str]) -> None:
        super().__init__(text)
        self.names = names


class Follower:
    def __init__(self, target: Target, cluster: ClusterRecord, store: Store) -> None:
        self._target, self._cluster, self._store = target, cluster, store
        # The longest that storing what an attempt has left may take.
        self.salvage_seconds = BULK_SECONDS
        # Set by `down`, whose user wants the machines gone whatever they hold.
        self.gives_up_work = False
        # Over all attempts.
        self.checkpoints_stored = 0
        self._forget()

    async def start(self, launch: Launch, secrets: dict[str, str]) -> None:
        await self.close(goes_on=True)
        secrets = await with_read_access(self._store, launch, secrets)
        await to_thread_shielded(
            self._store.write, f"{launch.keys.attempt}/{LAUNCH}", launch.dump()
        )
        self._cluster.attempt = Attempt(number=launch.number, purpose=launch.purpose)
        await self._target.submit(launch, secrets)
        self.is_following = True

    async def join(self) -> bool:
        """Take up training that was started earlier. Return whether it runs or has succeeded."""
        attempt, self.is_following = self._cluster.attempt, False
        if attempt and attempt.purpose == "train":
            await self._poll()
            self.is_following = self._status.phase not in ("failed", "cancelled")
        return self.is_following

    async def follow(self, until: Milestone | Literal["running"] | None = None) -> None:
        """Follow the attempt until all nodes reach `until`, or it ends. Close it if it fails."""
        while True:
            while self._unread and until not in self._reached:
                self._hear(*self._unread.popleft())
            if until in self._reached:
                return
            if self._status.has_ended:
                break
            await asyncio.sleep(self._pause)
            await self._poll()
        if error := self._error():
            # Whoever tries again or tears down meets the same refusal, and this error comes first.
            with suppress(HoldsOnlyCopy):
                await self.close()
            raise error

    async def close(self, goes_on: bool = False) -> None:
        """End the attempt, if there is one, and store what it has left on the nodes.

        It raises HoldsOnlyCopy while they may hold more. If the run `goes_on` with the nodes that
        answer, nothing happens to the others, and so they do not count.
        """
        if (attempt := self._cluster.attempt) is None:
            return
        left = (self._cluster.deadline or math.inf) - _TEARDOWN_SECONDS - clock.now()
        # Machines that keep their disks lose nothing by a slow upload, or may have to boot first.
        left = math.inf if attempt.keeps_disks else left
        problem = None
        try:
            async with asyncio.timeout(min(self.salvage_seconds, max(left, _TEARDOWN_SECONDS))):
                self._unread += await self._target.cancel()
        except Superseded:
            raise
        except Exception as error:
            # Whether this stands in the way of a retry or of teardown depends on the holdings.
            problem = "it took too long" if isinstance(error, TimeoutError) else describe(error)
        while self._unread:
            node, event = self._unread.popleft()
            if self._log(node, event) and event["kind"] == "failed":
                note(event["text"])
        holdings = self._target.holdings
        if problem and holdings:
            unasked = dict.fromkeys(holdings.unasked, problem)
            holdings = Holdings(holdings.unstored and f"{holdings.unstored}: {problem}", unasked)
        elif problem:
            note(f"The attempt could not be ended in good order: {problem}")
        if goes_on:
            holdings = Holdings(holdings.unstored)
        # Rented machines that keep no disk are about to end with all that they hold.
        is_at_limit = left <= 0 and self._cluster.hourly_cost != 0
        self.is_following = False
        require_expendable(holdings, is_demanded=self.gives_up_work or is_at_limit)
        self._cluster.attempt, self._target.holdings = None, Holdings()
        self._forget()

    def _log(self, node: str, event: Event) -> bool:
        """Print an event. Return False if an earlier owner of the run has logged it."""
        logged = self._cluster.attempt.logged if self._cluster.attempt else {}
        self._heard[node] += 1
        if is_new := self._heard[node] > logged.get(node, 0):
            logged[node] = self._heard[node]
        self._printer.print(node, event, is_new)
        return is_new

    def _forget(self) -> None:
        self.is_following = False
        # Each node's last event of each kind.
        self.latest: dict[str, dict[str, Event]] = defaultdict(dict)
        self._status, self._printer, self._pause = Status("waiting"), EventPrinter(), 0.0
        self._unread: deque[tuple[str, Event]] = deque()
        self._reached: set[str] = set()
        self._heard: Counter[str] = Counter()
        self._complaint = ""

    async def _poll(self) -> None:
        self._pause = self._target.poll_seconds
        try:
            self._status = status = await self._target.status()
        except TryAgain as error:
            # The attempt goes on, so an outage only delays the news.
            if str(error) != self._complaint:
                note(f"{error}\nAsking again")
            self._complaint, self._pause = str(error), max(self._pause, _OUTAGE_POLL_SECONDS)
            return
        self._unread += status.events
        if status.phase == "running" or status.events:
            self._reached.add("running")

    def _hear(self, node: str, event: Event) -> None:
        self._log(node, event)
        if event["kind"] == "restarted":
            self.latest.pop(node, None)
        elif event["kind"] == "stored":
            self.checkpoints_stored += 1
        elif event["kind"] == "reached":
            self._reached.add(event["milestone"])
        self.latest[node][event["kind"]] = event

    def _error(self) -> GpuflowError | None:
        failures = {
            e["failed"]["cause"]: e["failed"] for e in self.latest.values() if "failed" in e
        }
        if "limit" in failures:
            return LimitReached(failures["limit"]["text"])
        if "permanent" in failures:
            return GpuflowError(failures["permanent"]["text"])
        if "shards" in failures:
            return ShardsDamaged(failures["shards"]["text"], failures["shards"]["shards"])
        is_final = self._status.phase == "cancelled" or isinstance(
            self._status.error, PermanentError
        )
        if "transient" in failures and not is_final:
            text = failures["transient"]["text"]
            return Paused(text) if text == PAUSED else TryAgain(text)
        return self._status.error
