"""Starts or joins an attempt on any target, shows what it does, and raises why it has failed."""

from __future__ import annotations

import asyncio
from collections import defaultdict, deque
from typing import Literal

from gpuflow.core.concurrency import to_the_end
from gpuflow.core.errors import Displaced, GpuflowError, MustEnd, TryAgain, describe
from gpuflow.core.progress import Advance, GpusSampled, Output, StepsTaken, announce, note
from gpuflow.core.run.cluster import Attempt, ClusterRecord
from gpuflow.core.store import Store
from gpuflow.core.units import count, size
from gpuflow.infra.targets.base import Status, Target
from gpuflow.training.formats.events import Event, Milestone
from gpuflow.training.formats.launch import LAUNCH, Launch

SALVAGE_SECONDS = 300


class LimitReached(MustEnd):
    """The runners have stopped at the time that their launch gave them."""


class ShardsDamaged(TryAgain):
    def __init__(self, text: str, names: list[str]) -> None:
        super().__init__(text)
        self.names = names


class Follower:
    def __init__(self, target: Target, cluster: ClusterRecord, store: Store) -> None:
        self._target, self._cluster, self._store = target, cluster, store
        self._forget()

    async def start(self, launch: Launch, secrets: dict[str, str]) -> None:
        await self.close()
        await to_the_end(self._store.write, f"{launch.keys.attempt}/{LAUNCH}", launch.dump())
        self._cluster.attempt = Attempt(number=launch.number, purpose=launch.purpose)
        await self._target.submit(launch, secrets)
        self.is_following = True

    async def join(self) -> bool:
        """Whether training that was started earlier is still running, or has succeeded."""
        attempt, self.is_following = self._cluster.attempt, False
        if attempt and attempt.purpose == "train":
            await self._poll()
            self.is_following = self._status.phase not in ("failed", "cancelled")
        return self.is_following

    async def follow(self, until: Milestone | Literal["running"] | None = None) -> None:
        """Until all nodes are that far, or else to its end. A failed attempt is closed."""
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
            await self.close()
            raise error

    async def close(self) -> None:
        """End the attempt, if there is one, and store what it has left on the nodes."""
        if self._cluster.attempt is None:
            return
        try:
            async with asyncio.timeout(SALVAGE_SECONDS):
                self._unread += await self._target.cancel()
        except Displaced:
            raise
        except Exception as error:
            # Nothing that goes wrong here may stand in the way of a retry or of teardown.
            reason = "it took too long" if isinstance(error, TimeoutError) else describe(error)
            note(f"What was left on the nodes could not be saved: {reason}")
        for node, event in self._unread:
            self._printer.print(node, event)
            if event["kind"] == "failed":
                note(event["text"])
        self._cluster.attempt = None
        self._forget()

    def _forget(self) -> None:
        self.is_following = False
        # Each node's last event of each kind.
        self.latest: dict[str, dict[str, Event]] = defaultdict(dict)
        self._status, self._printer, self._pause = Status("waiting"), EventPrinter(), 0.0
        self._unread: deque[tuple[str, Event]] = deque()
        self._reached: set[str] = set()
        self._complaint = ""

    async def _poll(self) -> None:
        self._pause = self._target.poll_seconds
        try:
            self._status = status = await self._target.status()
        except TryAgain as error:
            # The attempt goes on, so an outage only delays the news.
            if str(error) != self._complaint:
                note(f"{error}\nAsking again")
            self._complaint = str(error)
            return
        self._unread += status.events
        if status.phase == "running" or status.events:
            self._reached.add("running")

    def _hear(self, node: str, event: Event) -> None:
        self._printer.print(node, event)
        if event["kind"] == "restarted":
            self.latest.pop(node, None)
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
        if "transient" in failures and self._status.phase != "cancelled":
            return TryAgain(failures["transient"]["text"])
        return self._status.error


_GPU_REPORT_SECONDS = 60.0


class EventPrinter:
    def __init__(self) -> None:
        self._gpus_reported: dict[str, float] = {}
        self._with_ranks: set[str] = set()
        # Bytes of shards, done and in all.
        self._fetching: dict[str, tuple[int, int]] = {}
        self._has_fetched = False

    def print(self, node: str, event: Event) -> None:
        match event["kind"]:
            case "log" if event["rank"] is not None:
                announce(Output(f"{node} rank {event['rank']}", event["text"]))
            # Once its ranks run, a launcher adds only tracebacks of its own, which bury theirs.
            case "log" if node not in self._with_ranks:
                announce(Output(node, event["text"]))
            case "started":
                (self._with_ranks.discard if event["rank"] is None else self._with_ranks.add)(node)
            case "fetching" if not self._has_fetched:
                self._fetching[node] = event["done"], event["total"]
                done, total = map(sum, zip(*self._fetching.values(), strict=True))
                announce(Advance(done / total, f"{size(done)} of {size(total)} sent"))
            case "fetched":
                self._has_fetched = True
                for name, own in event["nodes"].items():
                    copied = f"{own['copied']} copied ({size(own['bytes'])})"
                    copied = copied if own["copied"] else "none copied"
                    note(f"{name}: {count(own['shards'], 'shard')}, {copied}")
            case "stored":
                note(f"Stored {event['what']} ({size(event['bytes'])})")
            case "restarted":
                note(f"The platform has restarted {node}")
            case "note":
                note(f"{node}: {event['text']}")
            case "progress":
                text = (
                    f"epoch {event['epoch']}/{event['epochs']}, step {event['step']:,}, "
                    f"loss {event['loss']:.4f}, {event['samples_per_second']:,.0f} samples/s"
                )
                announce(Advance(event["fraction"], text))
                announce(StepsTaken(event["step"], event["loss"], event["seconds"]))
            case "gpu":
                announce(GpusSampled(node, event["gpus"]))
                self._print_gpus(node, event)

    def _print_gpus(self, node: str, event: Event) -> None:
        if event["time"] - self._gpus_reported.get(node, 0) >= _GPU_REPORT_SECONDS:
            self._gpus_reported[node] = event["time"]
            uses = (
                f"{use:.0f}% busy, {used:,.0f} of {all_:,.0f} MiB"
                for use, used, all_ in event["gpus"]
            )
            announce(Output(node, f"GPUs: {'; '.join(uses)}"))
