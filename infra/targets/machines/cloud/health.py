"""Matches what a cloud lists to a cluster's nodes, and waits until each answers or is lost."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection

from gpuflow.core import clock
from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.job.clouds import CloudTarget
from gpuflow.core.progress import note
from gpuflow.core.units import duration
from gpuflow.infra.remote.ssh import SshNode
from gpuflow.infra.targets.billing.accounts import Session
from gpuflow.infra.targets.billing.sweep import pause, settled_at
from gpuflow.infra.targets.billing.vendor import NODE_TAG, CloudResource, Machine, ZoneState


def is_alive(found: CloudResource | None) -> bool:
    return found is not None and found.state in ("starting", "ready")


class HealthCheck:
    def __init__(
        self,
        target: CloudTarget,
        state: ZoneState,
        session: Session,
        list_instances: Callable[[], Awaitable[list[CloudResource]]],
        connect: Callable[[str, Machine], SshNode],
        only: Collection[str] | None = None,
    ) -> None:
        self._names = [name for name in state.nodes if only is None or name in only]
        self._target, self._state, self._session = target, state, session
        self._list_instances, self._connect = list_instances, connect
        self.present: dict[str, SshNode] = {}
        # Each with the reason.
        self.lost: dict[str, str] = {}
        self._silent: dict[str, str] = {}
        self._is_pool = False

    async def run(self) -> None:
        began, listed_by, announced = clock.monotonic(), settled_at(), False
        while True:
            listed = {each.id: each for each in await self._list_instances()}
            self._assign(list(filter(is_alive, listed.values())))
            # A pool launches its replacements by itself, in its own time.
            is_overdue = clock.monotonic() > max(
                listed_by, began + self._target.create_timeout * self._is_pool
            )
            for name in self._names:
                if (machine := self._state.nodes[name]) is None and is_overdue:
                    self.lost[name] = "the cloud does not list it"
                elif machine is not None and not is_alive(listed.get(machine.id)):
                    self.lost[name] = "the cloud has stopped it or taken it away"
            # The rest go on booting while these are replaced.
            if self.lost:
                return
            await on_all(self._waited_for(), lambda name: self._try_to_reach(name, listed))  # noqa: B023
            if not self._waited_for():
                return
            is_all_listed = all(self._state.nodes.values())
            if is_all_listed and clock.monotonic() - began > self._target.wait_for_node:
                return self._give_up()
            if not announced:
                announced = True
                note(f"Waiting for {', '.join(self._waited_for())} to answer")
            await pause()

    def _waited_for(self) -> list[str]:
        return [name for name in self._names if name not in self.present]

    def _assign(self, alive: list[CloudResource]) -> None:
        nodes = self._state.nodes
        taken = {machine.id for machine in nodes.values() if machine}
        for found in alive:
            self._is_pool |= NODE_TAG not in found.tags
            # A pool's members are all alike, and carry no name of ours.
            free = (n for n in nodes if not nodes[n] and found.tags.get(NODE_TAG, n) == n)
            if found.id not in taken and (name := next(free, None)):
                nodes[name] = Machine(id=found.id)

    async def _try_to_reach(self, name: str, listed: dict[str, CloudResource]) -> None:
        machine = self._state.nodes[name]
        # On GCP, a machine that Pulumi has made anew has its forerunner's id, and another address.
        may_have_moved = name in self._silent
        self._silent[name] = "it is still starting"
        if machine is None or (found := listed[machine.id]).state != "ready":
            return
        if may_have_moved or not machine.root:
            addresses = await self._session.call(lambda account: account.addresses(found))
            machine.private_address, machine.public_address = addresses
        if not (
            machine.private_address if self._target.network.private else machine.public_address
        ):
            self._silent[name] = "it has no address"
            return
        node = self._connect(name, machine)
        try:
            await node.reach()
        except TryAgain as error:
            self._silent[name] = str(error)
        else:
            self.present[name], machine.root = node, node.root

    def _give_up(self) -> None:
        waited, silent = duration(self._target.wait_for_node), self._waited_for()
        if not any(machine and machine.root for machine in self._state.nodes.values()):
            raise GpuflowError(
                f"No node has answered in {waited}: {self._silent[silent[0]]}\nCheck that "
                "SSH is open to the address from which this machine connects. Behind a proxy or a "
                "VPN, give that in target.allow_from. The image has to run boot scripts. If the "
                "machines are only slow, raise target.wait_for_node."
            )
        self.lost = {name: f"no answer in {waited}: {self._silent[name]}" for name in silent}
