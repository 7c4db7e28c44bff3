"""Reads an attempt's journals, relays what they say, and sees how it ends."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable

from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import NodeLost, TryAgain, Unreachable
from gpuflow.core.progress import note
from gpuflow.core.run.record import Attempt
from gpuflow.core.units import duration
from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.attempts.launch import attempt_dir, nodes_of
from gpuflow.infra.attempts.relay import Relay
from gpuflow.infra.attempts.verdict import Cause, NodeJournal, Weight, first_cause
from gpuflow.infra.remote.node import Node
from gpuflow.training.formats.events import JOURNAL, Event, JournalParser

LOST_SECONDS = 60.0
_LOST_AMID_FAILURE_SECONDS = 5.0
_RECONNECT_SECONDS = 1.0
_POLL_SECONDS = 0.1
_REMOTE_POLL_SECONDS = 0.25
_SILENCE_SECONDS = 3.0
# How long to wait, after a failure, for a weightier one to be reported.
_GRACE_SECONDS = {Weight.OWN_ERROR: 3.0, Weight.CRASH: 5.0, Weight.ECHO: 20.0}


class Follower:
    def __init__(
        self,
        cluster: Cluster,
        attempt: Attempt,
        on_event: Callable[[Node, Event], None] | None = None,
    ) -> None:
        self._cluster, self._attempt, self._on_event = cluster, attempt, on_event
        nodes = nodes_of(cluster, attempt)
        self.journals = {node: NodeJournal() for node in nodes}
        self._parsers = {node: JournalParser() for node in nodes}
        self._active_at = time.monotonic()
        self._answered_at = dict.fromkeys(nodes, self._active_at)
        self._complained_of: dict[Node, float] = {}
        self._relay = Relay()

    @property
    def succeeded(self) -> bool:
        return sum(each.succeeded for each in self.journals.values()) == len(self._attempt.nodes)

    def cause(self) -> Cause | None:
        return first_cause({node.name: journal for node, journal in self.journals.items()})

    async def follow(
        self, limit: float = math.inf, until: Callable[[], bool] = lambda: False
    ) -> bool:
        """True once all nodes have succeeded, False at `limit` or `until`. Raises a failure."""
        reading = asyncio.ensure_future(on_all(self.journals, self._read_until_over))
        self._active_at = time.monotonic()
        deadline, failed_at = self._active_at + limit, math.inf
        try:
            while True:
                await asyncio.wait([reading], timeout=_POLL_SECONDS)
                now = time.monotonic()
                if reading.done():
                    reading.result()
                if cause := self.cause():
                    failed_at = min(failed_at, now)
                    waited = now - failed_at >= _GRACE_SECONDS.get(cause.weight, 0)
                    # A node that has not answered since may be the real cause.
                    settled = waited and self._all_answered(failed_at)
                    if settled or reading.done() or cause.weight is Weight.LOST:
                        raise cause.as_error()
                elif reading.done() or now >= deadline or until():
                    return reading.done()
                else:
                    self._raise_if_stalled()
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)

    async def catch_up(self, node: Node, relay: bool = True) -> bool:
        """Read all that the node has written so far. Returns whether there was anything."""
        path, parser = f"{attempt_dir(node, self._attempt)}/{JOURNAL}", self._parsers[node]
        start = parser.offset
        while data := await node.read(path, parser.offset):
            for event in parser.feed(data):
                self.journals[node].hear(event)
                if event["kind"] != "gpu":
                    self._active_at = time.monotonic()
                if self._on_event:
                    self._on_event(node, event)
                if relay:
                    self._relay.tell(node.name, self.journals[node], event)
            # A node that writes without pause must not starve the others.
            await asyncio.sleep(0)
        return parser.offset > start

    async def probe(self, node: Node, relay: bool = True) -> None:
        alive = await self._cluster.ask(node, "alive", attempt=attempt_dir(node, self._attempt))
        await self.catch_up(node, relay)
        self.journals[node].vanished = not alive and not self.journals[node].is_over

    async def _read_until_over(self, node: Node) -> None:
        journal, heard_at = self.journals[node], time.monotonic()
        while not journal.is_over:
            asked_at = time.monotonic()
            try:
                if await self.catch_up(node):
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > _SILENCE_SECONDS:
                    await self.probe(node)
                    heard_at = time.monotonic()
                self._answered_at[node] = asked_at
            except NodeLost as error:
                journal.lost = str(error)
            except Unreachable as error:
                await self._bear_with(node, error)
            if not journal.is_over:
                await asyncio.sleep(_POLL_SECONDS if node.is_controller else _REMOTE_POLL_SECONDS)

    async def _bear_with(self, node: Node, error: Unreachable) -> None:
        """The node trains on without us, so a broken link alone ends nothing."""
        since = self._answered_at[node]
        if self._complained_of.get(node) != since:
            self._complained_of[node] = since
            note(f"{error}. Reconnecting.")
        # While its peers report a failure, there is no training left to wait for.
        patience = _LOST_AMID_FAILURE_SECONDS if self.cause() else LOST_SECONDS
        if time.monotonic() - since > patience:
            self.journals[node].lost = str(error)
        else:
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _all_answered(self, since: float) -> bool:
        live = (node for node, journal in self.journals.items() if not journal.is_over)
        return all(self._answered_at[node] >= since for node in live)

    def _raise_if_stalled(self) -> None:
        """Silence counts only up to the last time that every node was known to be silent."""
        stall = self._cluster.run.job.limits.stall
        running = not all(journal.is_over for journal in self.journals.values())
        if running and self._all_answered(self._active_at + stall):
            raise TryAgain(
                f"No step, log line or checkpoint for {duration(stall)}, so the job is taken to be "
                "hung. If it is meant to be silent for so long, raise limits.stall."
            )
