"""Implements what all targets with machines share: starting a runner on each, and following it."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gpuflow.core.concurrency import on_all, to_thread_shielded, try_on_all
from gpuflow.core.errors import GpuflowError, Superseded
from gpuflow.core.progress import note
from gpuflow.core.store import keys
from gpuflow.infra.remote.commands import remove, run_checked
from gpuflow.infra.remote.node import Node
from gpuflow.infra.targets.access import (
    Access,
    hand_over,
    open_access,
    require_no_controller,
    sizes_for,
)
from gpuflow.infra.targets.base import Events, Status, Target
from gpuflow.infra.targets.custody import Holdings, may_hold_only_copy
from gpuflow.infra.targets.machines.runners import POLL_SECONDS, Provider, Runners
from gpuflow.infra.targets.reports import AttemptReports
from gpuflow.training.formats.events import JOURNAL
from gpuflow.training.formats.grant import Grant, Scope
from gpuflow.training.formats.launch import LAUNCH, PAUSE_REQUEST, Launch, attempt_folder

_NEXT_BEAT_SECONDS = 30.0
_NO_ANSWER = "it does not answer"
# In a node's journal: its runner has ended, or has reported a fault such as a lost peer.
_HAS_LOST_PEER = '"kind": "finished"|"cause": "transient"'


class Machines(Target):
    """A subclass supplies the machines, and hands them to `_use`."""

    poll_seconds = POLL_SECONDS
    _nodes: Sequence[Node] = ()
    _runners: Runners | None = None

    def gpus_by_node(self) -> dict[str, int]:
        return {node.name: len(self._cluster.setups[node.name].gpus) for node in self._nodes}

    async def submit(self, launch: Launch, secrets: dict[str, str]) -> None:
        nodes, attempt = list(self._nodes), self._attempt
        if launch.purpose == "train":
            await self._send_inputs(launch)
        launch = self._as_nodes_see(launch)
        attempt.addresses = {node.name: node.address for node in nodes}
        self._owner.save()
        self._runners = runners = self._runners_of(launch)
        if launch.purpose != "train":
            sizes = (
                await to_thread_shielded(sizes_for, self._store, launch)
                if launch.keys.champion
                else {}
            )
            return await runners.start(nodes, attempt.addresses, secrets, Access(sizes=sizes))
        access, ending = await self._access(launch, nodes), await self._ending()
        if not (access.problem and self._cluster.detaches):
            await runners.start(nodes, attempt.addresses, secrets, access, **ending)
        if access.problem:
            require_no_controller(access.problem, self._cluster.detaches)
        elif access.grant:
            note(f"The nodes read and write {self.volume.location} themselves")
        attempt.is_unattended = not access.problem
        await self._prepare_for_deadline(nodes)
        self._owner.save()

    async def status(self) -> Status:
        self._runners = self._runners or self._runners_of(await self._stored_launch())
        return await self._runners.status(list(self._nodes))

    async def probe(self, is_thorough: bool) -> Status:
        known = await to_thread_shielded(self._probe_store)
        if known.phase != "unknown" or not is_thorough:
            return known
        # The store may only just be back from an outage, or be out of the nodes' reach alone.
        nodes = await self.attach()
        if not self._attempt.addresses.keys() <= {node.name for node in nodes}:
            await asyncio.sleep(_NEXT_BEAT_SECONDS)
            return await to_thread_shielded(self._probe_store)
        status = await self._runners_of(await self._stored_launch()).follow(nodes, lambda: True)
        return (
            await to_thread_shielded(self._probe_store) if status.has_ended else Status("running")
        )

    async def cancel(self) -> Events:
        runners, self._runners = self._runners, None
        events = runners.take_events() if runners else []
        if runners:
            runners.disconnect()
        attempt = self._attempt
        attempt.is_saved |= bool(runners and runners.is_saved)
        # Until more is known, since any of what follows may fail.
        may_hold = await self._may_hold_only_copy()
        self.holdings = Holdings(unasked=dict.fromkeys(attempt.addresses, _NO_ANSWER))
        self.holdings = self.holdings if may_hold else Holdings()
        if may_hold:
            await self._start_stopped()
        nodes = [n for n in self._nodes or await self.attach() if n.name in attempt.addresses]

        # If one is out of reach, the other nodes' saves can still be stored.
        unreached = await try_on_all(nodes, lambda node: node.run(["true"]))
        nodes = [node for node in nodes if node not in unreached]
        silent = attempt.addresses.keys() - {node.name for node in nodes}
        if silent and attempt.has_lost_node is None:
            # Asked only once, since from here on the journals also tell of our own doing.
            attempt.has_lost_node = await self._have_lost_peer(nodes)
            self._try_to_save()
        if silent and may_hold and (self._nodes or attempt.has_lost_node):
            # A node that has rebooted refuses commands until it is reached anew.
            nodes += await self._reach_again(silent)
            silent -= {node.name for node in nodes}
        is_kept = silent and await self._may_hold_only_copy()
        self.holdings = Holdings(unasked=await self._not_gone(silent) if is_kept else {})
        await try_on_all(nodes, lambda node: node.end_processes())

        if attempt.purpose == "train" and not attempt.is_saved and nodes:
            self.holdings.unstored = "What is left on the nodes could not be stored"
            runners = self._runners_of(runners.launch if runners else await self._stored_launch())
            events += await self._salvage(runners, nodes)
        if not self.holdings and runners and (attempt.is_saved or runners.is_saved):
            await try_on_all(nodes, lambda node: remove(node, self._folder_on(node)))
        if self.holdings.unasked:
            await self._stop_overdue(self.holdings.unasked)
        return events

    async def request_pause(self) -> None:
        leader = self._nodes[0]
        marker = f"{self._folder_on(leader)}/{PAUSE_REQUEST}"
        await run_checked(leader, ["touch", marker], "asking training to pause")

    def admit(self, new: list[Node]) -> list[Node]:
        return self._use([*self._nodes, *new])

    def close(self) -> None:
        self._use([])

    def _use(self, nodes: Sequence[Node]) -> list[Node]:
        if self._runners:
            self._runners.disconnect()
        self._nodes = nodes
        return list(nodes)

    def _runners_of(self, launch: Launch) -> Runners:
        can_spare = len(launch.nodes) > (self._cluster.settings.get("min_nodes") or math.inf)
        provider = Provider(partial(self._grant, launch.keys.scope), self._confirms_loss, can_spare)
        store = self.volume if launch.purpose == "train" else self._store
        return Runners(launch, self._cluster.setups, store, self._owner.confirm, provider)

    async def _send_inputs(self, launch: Launch) -> None:
        """Copy what training reads to the volume, if that is not the store itself."""
        return

    def _as_nodes_see(self, launch: Launch) -> Launch:
        """Return the launch with the keys that its inputs have in the volume."""
        return launch

    @property
    def _lingers(self) -> float:
        """Return how long the machines go on billing once their work is stored."""
        return 0

    def _grant(self, scope: Scope) -> Grant:
        return self._store.grant(scope, self._cluster.deadline or math.inf)

    async def _confirms_loss(self, name: str, has_lost_peer: bool) -> bool:
        """Return whether to give up waiting for a node that has gone silent."""
        return True

    async def _reach_again(self, names: Collection[str]) -> list[Node]:
        """Return those of these silent nodes that answer after all."""
        return [node for node in await self.attach() if node.name in names]

    async def _not_gone(self, names: Collection[str]) -> dict[str, str]:
        """Return why each of these silent nodes cannot be asked, unless its disk is gone."""
        return dict.fromkeys(sorted(names), _NO_ANSWER)

    async def _prepare_for_deadline(self, nodes: list[Node]) -> None:
        """Tell machines that end themselves whether to keep their disks."""
        return

    async def _start_stopped(self) -> None:
        """Start the machines that have stopped with their disks, so that they can be asked."""
        return

    async def _stop_overdue(self, names: Collection[str]) -> None:
        """End the billing of those machines that should have stopped by now. Their disks stay."""
        return

    async def _may_hold_only_copy(self) -> bool:
        attempt = self._attempt
        if not may_hold_only_copy(attempt, is_store_there=False):
            return False
        try:
            status = await to_thread_shielded(self._probe_store)
            description = keys.model_description(self._cluster.run_id)
            has_model = await to_thread_shielded(self.volume.read, description) is not None
        except (GpuflowError, OSError):
            return True
        is_stored = has_model or status.phase in ("succeeded", "failed")
        return not is_stored and may_hold_only_copy(attempt, is_store_there=True)

    async def _have_lost_peer(self, nodes: Sequence[Node]) -> bool:
        found = []

        async def search(node: Node) -> None:
            journal = f"{self._folder_on(node)}/{JOURNAL}"
            found.append(not (await node.run(["grep", "-qE", _HAS_LOST_PEER, journal])).code)

        await try_on_all(nodes, search)
        return any(found)

    async def _is_store_there(self) -> bool:
        with suppress(GpuflowError, OSError):
            await to_thread_shielded(self.volume.read, keys.cluster(self._cluster.id))
            return True
        return False

    def _try_to_save(self) -> None:
        """Save the cluster's record if possible. Teardown must not depend on the store."""
        try:
            self._owner.save()
        except Superseded:
            raise
        except (GpuflowError, OSError):
            return

    async def _ending(self) -> dict[str, Any]:
        """Return the settings with which a runner ends its own machine."""
        return {}

    async def _access(self, launch: Launch, nodes: list[Node]) -> Access:
        await to_thread_shielded(hand_over, self.volume, launch, self._owner.confirm)
        await to_thread_shielded(self._owner.confirm)
        if self.volume.is_folder and all(node.is_controller for node in nodes):
            return Access()
        return await to_thread_shielded(
            open_access, self.volume, launch, partial(self._grant, launch.keys.scope)
        )

    def _probe_store(self) -> Status:
        attempt = self._attempt
        found = AttemptReports(
            self.volume, self._cluster.run_id, attempt.number, attempt.addresses
        ).probe()
        if found.billed_until:
            return replace(found, billed_until=found.billed_until + self._lingers)
        return found if attempt.is_unattended else Status("unknown")

    async def _stored_launch(self) -> Launch:
        key = f"{keys.attempt(self._cluster.run_id, self._attempt.number)}/{LAUNCH}"
        if (data := await to_thread_shielded(self._store.read, key)) is None:
            raise GpuflowError(f"{self._store.url(key)} is missing from the store")
        return self._as_nodes_see(Launch.load(data))

    def _folder_on(self, node: Node) -> str:
        return attempt_folder(node.folder, self._attempt.number)

    async def _salvage(self, runners: Runners, nodes: list[Node]) -> Events:
        """Start new runners to store what the old ones have left on disk, even after a reboot."""
        ranked = [n for share in runners.launch.nodes for n in nodes if n.name == share.name]
        tests = await on_all(ranked, lambda n: n.run(["ls", f"{self._folder_on(n)}/{JOURNAL}"]))
        if not (holders := [n for n, test in zip(ranked, tests, strict=True) if not test.code]):
            self.holdings.unstored = None
            return []
        access = await self._access(runners.launch, holders)
        await runners.start(holders, self._attempt.addresses, {}, access, salvage=True)
        events = (await runners.follow(holders)).events
        if runners.is_saved:
            self.holdings.unstored = None
        elif len(holders) < len(self._attempt.addresses) and await self._is_store_there():
            # No later try could make a whole of it, unless the silent nodes come back.
            note("The last save could not be stored without the nodes that are missing")
            self.holdings.unstored = None
        return events
