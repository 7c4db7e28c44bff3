"""Starts and follows one attempt's runners on machines that the controller reaches."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpuflow.core import clock
from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import TryAgain
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import NodeSetup
from gpuflow.core.store import Store
from gpuflow.infra.remote.commands import ask
from gpuflow.infra.remote.link import Link
from gpuflow.infra.remote.node import Node
from gpuflow.infra.remote.relay import RelayServer
from gpuflow.infra.targets.access import Access, relayed
from gpuflow.infra.targets.base import Events, Status
from gpuflow.infra.targets.reports import AttemptReports
from gpuflow.training.formats.events import Event
from gpuflow.training.formats.grant import Grant
from gpuflow.training.formats.launch import Launch

POLL_SECONDS = 0.05
LOST_SECONDS = 60.0
# Once a failure is reported, there is no training left to wait for.
_LOST_AMID_FAILURE_SECONDS = 8.0
_SPARED_SECONDS = 1.0
_RENDEZVOUS_SECONDS = 120
_GRANT_POLL_SECONDS = 2.0


@dataclass(frozen=True)
class Provider:
    """The hooks through which the machines' provider takes part in following their runners."""

    new_grant: Callable[[], Grant]
    # Takes a silent node's name, and whether its peers have lost it too. It returns False for as
    # long as the fault may be on our side.
    confirms_loss: Callable[[str, bool], Awaitable[bool]]
    # Whether the run can go on at once with a node less.
    can_spare_node: bool = False


class Runners:
    def __init__(
        self,
        launch: Launch,
        setups: Mapping[str, NodeSetup],
        store: Store,
        confirm: Callable[[], None],
        provider: Provider | None = None,
    ) -> None:
        self.launch, self._setups, self._store, self._provider = launch, setups, store, provider
        relay = RelayServer(store, launch.keys, confirm, provider.new_grant if provider else None)
        self._names = [each.name for each in launch.nodes]
        reports = AttemptReports(store, launch.run_id, launch.number, self._names).readers
        self._links = {
            name: Link(launch.number, relay, reports[name], partial(self._hear, name))
            for name in self._names
        }
        self._tasks: list[asyncio.Task[None]] = []
        self._events: Events = []
        self._finished: dict[str, Event] = {}
        self._has_failed, self._cut_off_at = False, float("-inf")
        self._has_lost_peer = False
        # The nodes whose first runner has died, so that only a salvage has finished there.
        self._salvaged: list[str] = []

    @property
    def is_saved(self) -> bool:
        """Return whether the leader has said that the store has all of the attempt's work."""
        return any(event["is_saved"] for event in self._finished.values())

    async def start(
        self,
        nodes: list[Node],
        addresses: Mapping[str, str],
        secrets: dict[str, str],
        access: Access,
        salvage: bool = False,
        **rented: Any,
    ) -> None:
        """Start a runner on each node.

        To salvage, pass those of the launch's nodes that remain. `rented` tells the runners how
        their machines end themselves.
        """
        self._links = {node.name: self._links[node.name] for node in nodes}
        settles_at = access.grant.settles_at if access.grant else 0

        async def start(node: Node, port: int) -> int:
            setup, rank = self._setups[node.name], self._names.index(node.name)
            host = {
                "rank": rank,
                "leader": addresses[nodes[0].name],
                "port": port,
                "rendezvous_seconds": _RENDEZVOUS_SECONDS + max(settles_at - clock.now(), 0),
                "folder": node.folder,
                "shard_dir": shard_dir(node, self.launch.nodes[rank].data_dir),
                "secrets": secrets,
                "is_verified": True,
                "addresses": [addresses[name] for name in self._names],
                "interface": node.interface,
                "fabric": node.role.fabric,
                "fabric_env": dict(node.role.fabric_env),
                "tool_cache": node.tool_cache,
                "stores_compiled": node.role.compiled_key is not None,
                "salvaging": [self._names.index(each.name) for each in nodes] if salvage else None,
                "spot_notice": node.role.spot_notice,
                **setup.model_dump(include={"python", "cores", "gpus", "image_id"}),
                **rented,
            }
            launch, store = (
                self.launch.dump().decode(),
                access.request(self._store, node.is_controller),
            )
            started = await _start(node, setup.python, launch=launch, host=host, store=store)
            if started["problem"]:
                access.problem = relayed(node.name, started["problem"])
            self._links[node.name].report.offset = started["offset"]
            return int(started["port"])

        port = await start(nodes[0], 0)
        await on_all(nodes[1:], lambda node: start(node, port))

    async def status(self, nodes: list[Node]) -> Status:
        """Return the attempt's status.

        Raise NodeLost if a node stays out of reach. A lost node may be the cause of any other
        failure. With no nodes, it goes by what they write to the store.
        """
        self._tasks = self._tasks or self._connect(nodes)
        while True:
            if failed := next((t for t in self._tasks if t.done() and t.exception()), None):
                self.disconnect()
                failed.result()
            # What has happened so far is read first, since it may show that the attempt is over.
            if all(link.has_caught_up or link.is_over for link in self._links.values()):
                break
            await asyncio.sleep(POLL_SECONDS)
        if not all(link.is_connected or link.is_over for link in self._links.values()):
            return Status("waiting", events=self.take_events())
        over = [name for name, link in self._links.items() if link.is_over]
        for name in (name for name in over if name not in self._finished):
            # A machine that has ended itself has been replaced by one with no journal.
            await self._links[name].read_store()
        if vanished := [name for name in over if name not in self._finished]:
            error = TryAgain(f"{vanished[0]}: its processes have vanished")
            return Status("failed", error=error, events=self.take_events())
        if len(over) < len(self._links):
            return Status("running", events=self.take_events())
        if self._salvaged:
            error = TryAgain(f"{self._salvaged[0]}: training was cut short")
            return Status("failed", error=error, events=self.take_events())
        return Status("failed" if self._has_failed else "succeeded", events=self.take_events())

    async def follow(self, nodes: list[Node], until: Callable[[], bool] = lambda: False) -> Status:
        """Follow the runners to their end, or until `until`. The status has all their events."""
        events: Events = []
        try:
            while not (status := await self.status(nodes)).has_ended and not until():
                events += status.events
                await asyncio.sleep(POLL_SECONDS)
        finally:
            self.disconnect()
        return Status(status.phase, events=events + status.events)

    def take_events(self) -> Events:
        events, self._events = self._events, []
        return events

    def disconnect(self) -> None:
        """Close the links. The next `status` reads on from where they left off."""
        for task in self._tasks:
            task.cancel()
        self._tasks = []
        for link in self._links.values():
            link.is_connected = link.has_caught_up = False

    def _connect(self, nodes: list[Node]) -> list[asyncio.Task[None]]:
        at_hand, tasks = {node.name: node for node in nodes if node.name in self._setups}, []
        for name, link in self._links.items():
            link.is_over |= bool(nodes) and name not in at_hand
            if link.is_over:
                continue
            is_lost = partial(self._is_lost, name)
            if nodes:
                following = link.follow(at_hand[name], self._setups[name].python, is_lost)
            else:
                following = link.follow_in_store(name, is_lost, self._store.poll_seconds)
            tasks.append(asyncio.create_task(following))
        return tasks

    async def _is_lost(self, name: str, silent_seconds: float) -> bool:
        patience = (
            min(LOST_SECONDS, _LOST_AMID_FAILURE_SECONDS) if self._has_failed else LOST_SECONDS
        )
        if (
            self._provider
            and self._provider.can_spare_node
            and (self._has_failed or self._finished)
        ):
            patience = _SPARED_SECONDS
        if min(silent_seconds, clock.monotonic() - self._cut_off_at) <= patience:
            return False
        has_lost_peer = self._has_lost_peer or bool(self._finished)
        if self._provider and not await self._provider.confirms_loss(name, has_lost_peer):
            self._cut_off_at = clock.monotonic()
            return False
        return True

    def _hear(self, name: str, event: Event) -> None:
        self._events.append((name, event))
        self._has_failed |= event["kind"] == "failed"
        self._has_lost_peer |= event["kind"] == "failed" and event["cause"] == "transient"
        if event["kind"] == "finished":
            if event.get("is_salvage") and name not in self._finished:
                self._salvaged.append(name)
            self._finished[name] = event


async def _start(node: Node, python: str, **request: Any) -> dict[str, Any]:
    """Start a node's runner, once its grant holds. The runner stops saying `is_early` in time."""
    has_said = False
    while (started := await ask(node, python, "start", **request, now=clock.now())).get("is_early"):
        if not has_said:
            note(f"{node.name}: waiting for its new access to the bucket, for up to ten minutes")
        has_said = True
        await asyncio.sleep(_GRANT_POLL_SECONDS)
    return dict(started)


def shard_dir(node: Node, data_dir: str | None) -> str:
    """Return where a node keeps shards: the shared cache, or for data.on_nodes the run's folder."""
    return f"{node.folder}/own-shards" if data_dir else node.shard_cache
