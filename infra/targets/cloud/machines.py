"""A run's machines in one zone: creates them, and replaces lost ones."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import GpuflowError, NoCapacity, NodeLost
from gpuflow.core.job.clouds import CloudTarget
from gpuflow.core.job.targets import Host
from gpuflow.core.progress import note
from gpuflow.core.units import count
from gpuflow.infra.remote.addresses import peer_address
from gpuflow.infra.remote.connect import Route
from gpuflow.infra.remote.node import Role
from gpuflow.infra.remote.ssh import SshNode
from gpuflow.infra.targets.cloud.contract import NODE_TAG, CloudResource
from gpuflow.infra.targets.cloud.guest import SCRATCH, USER, prove_timer
from gpuflow.infra.targets.cloud.health import HealthCheck, is_alive
from gpuflow.infra.targets.cloud.placement import Machine, SiteRecord
from gpuflow.infra.targets.cloud.request import nodes_of, resources_for
from gpuflow.infra.targets.cloud.site import Belonging, LiveSite
from gpuflow.infra.targets.cloud.sweep import settled_at, sweep
from gpuflow.infra.targets.registry import cloud_of

# A spot machine's programs may fail a little before the cloud lists it as taken.
_PREEMPTION_LAG_SECONDS = 15.0


class Machines(LiveSite):
    def __init__(self, target: CloudTarget, record: SiteRecord, belonging: Belonging) -> None:
        super().__init__(target, record, belonging)
        self._target, self._cloud, self._groups = target, cloud_of(target.kind), nodes_of(target)
        self._nodes: dict[tuple[str, str], SshNode] = {}

    async def why_unusable(self) -> str | None:
        if self.record.is_creating:
            return "An earlier create did not finish, so all that it made is removed first"
        if not self._has_keys():
            return "This machine lacks the run's passphrase, so new machines replace the run's"
        return None

    async def create(self, save: Callable[[], None]) -> None:
        """Whatever of the site does not exist."""
        record, (store_id, run_id) = self.record, self._ids
        host_private = self._keys.host_private
        resources = resources_for(
            self._target,
            store_id=store_id,
            run_id=run_id,
            number=record.number,
            zone=record.zone,
            deadline=record.deadline,
            nodes={name: self._groups[name] for name in record.nodes},
            known=record.known,
            login_public=record.login_public,
            host_private=host_private,
        )
        record.is_creating = True
        save()
        await self._up(resources, host_private)
        record.is_creating = False
        save()

    async def gather(self, save: Callable[[], None], replacements: int) -> list[SshNode]:
        """All nodes, ready for use. Those that are lost are replaced, so many times at most."""
        for left in range(replacements, -1, -1):
            roll = HealthCheck(
                self._target, self.record, self._session, self._instances, self._node
            )
            await roll.hold()
            save()
            if not roll.lost:
                break
            reasons = "\n".join(f"{name} is lost: {why}" for name, why in roll.lost.items())
            if any(self._groups[name].recovery == "manual" for name in roll.lost):
                raise GpuflowError(f"{reasons}\nStopping, as its recovery is manual.")
            if not left:
                raise NoCapacity(f"{self._where} keeps losing machines: {reasons}")
            note(f"{reasons}\nReplacing {', '.join(roll.lost)}")
            await self._replace(list(roll.lost), save)
        nodes = [roll.present[name] for name in self.record.nodes]
        for node in nodes:
            own = Host(host=node.name, address=self._machine(node.name).private_address)
            node.address, node.interface = peer_address(own, node.facts, len(self._groups) == 1)
        # Here already, before the driver's install is paid for.
        await on_all(nodes, prove_timer)
        await on_all(nodes, SshNode.make_folder)
        return nodes

    async def attach(self) -> list[SshNode]:
        known = {name: each for name, each in self.record.nodes.items() if each and each.root}
        if known and not self._has_keys():
            raise GpuflowError(
                "This machine lacks the run's passphrase, and so its SSH key. Set "
                "PULUMI_CONFIG_PASSPHRASE to the one that the run was started with."
            )

        async def reached(name: str) -> SshNode | None:
            try:
                await (node := self._node(name, known[name])).reach()
            except GpuflowError:
                return None
            return node

        return [node for node in await on_all(known, reached) if node]

    async def check(self, after_failure: bool) -> None:
        await self._raise_if_node_lost()
        if after_failure and any(group.spot for group in self._groups.values()):
            await asyncio.sleep(_PREEMPTION_LAG_SECONDS)
            await self._raise_if_node_lost()

    async def _raise_if_node_lost(self) -> None:
        listed = {each.id: each for each in await self._instances()}
        for name, machine in self.record.nodes.items():
            if machine and not is_alive(listed.get(machine.id)):
                raise NodeLost(f"{name} has been stopped or taken away by the cloud")

    def close(self) -> None:
        for node in self._nodes.values():
            node.close()

    def _may_be_unlisted(self) -> bool:
        record = self.record
        return record.is_creating or record.had_failed_create or not all(record.nodes.values())

    async def _instances(self) -> list[CloudResource]:
        return await self._session.find(*self._ids, only_instances=True)

    def _machine(self, name: str) -> Machine:
        machine = self.record.nodes[name]
        assert machine is not None
        return machine

    def _node(self, name: str, machine: Machine) -> SshNode:
        is_private = self._target.network.private
        address = machine.private_address if is_private else machine.public_address
        if (key := (name, f"{machine.id} {address}")) not in self._nodes:
            group = self._groups[name]
            offer = self._cloud.offer(self._target, group)
            timer = None if self._cloud.keeps_deadline else self.record.deadline
            role = Role(
                offer.gpus, group.recipes, True, True, offer.fabric, offer.needs_fabric, timer
            )
            route = Route(
                f"{USER}@{address}", pinned=(self._keys.login, self._keys.host.convert_to_public())
            )
            folder = f"{SCRATCH}/gpuflow" if offer.has_scratch else "~/.gpuflow"
            node = self._nodes[key] = SshNode(name, role, route, folder, self._ids[1], machine.root)
            node.cloud_id, node.public_address = machine.id, machine.public_address
        return self._nodes[key]

    async def _replace(self, names: list[str], save: Callable[[], None]) -> None:
        await self._delete_machines_of(names)
        self.record.nodes |= dict.fromkeys(names)
        try:
            await self.create(save)
        except NoCapacity as refusal:
            rest = {name: each for name, each in self.record.nodes.items() if name not in names}
            if len(rest) < (self._target.min_nodes or self._target.node_count):
                raise
            note(f"{refusal}\nGoing on with {count(len(rest), 'node')}")
            await self._delete_machines_of(names, not_before=settled_at())
            self.record.nodes = rest
            self.record.is_creating, self.record.had_failed_create = False, True
            save()

    async def _delete_machines_of(self, names: list[str], not_before: float = 0) -> None:
        ids = {each.id for name in names if (each := self.record.nodes[name])}

        def is_theirs(found: CloudResource) -> bool:
            is_named = found.tags.get(NODE_TAG) in names
            return found.kind == "instance" and (is_named or found.id in ids)

        await sweep(self._session, *self._ids, not_before, only=is_theirs)
