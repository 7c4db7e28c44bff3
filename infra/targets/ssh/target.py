"""Takes hosts that the user owns into use, and leaves them as they were found."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import GpuflowError, Unreachable
from gpuflow.core.job.schema import job_from
from gpuflow.core.job.targets import SshTarget
from gpuflow.core.progress import note
from gpuflow.core.run.budget import Budget
from gpuflow.core.run.record import RunRecord
from gpuflow.core.units import count, duration
from gpuflow.infra.remote.addresses import peer_address
from gpuflow.infra.remote.commands import run_checked, script
from gpuflow.infra.remote.connect import Route
from gpuflow.infra.remote.node import BULK_SECONDS, Node, Role
from gpuflow.infra.remote.ssh import SshNode

_POLL_SECONDS = 2.0


class SshHosts:
    """The placement lists the `active` hosts, and our folder on each host that was `touched`."""

    def __init__(self, record: RunRecord) -> None:
        job = job_from(record.job)
        assert isinstance(job.target, SshTarget)
        self._record, self._config, self._allowance = record, job.target, Budget(record, job)
        self._hosts = job.target.named_hosts()
        self._nodes = {name: self._node(name) for name in self._hosts}

    async def provision(self, save: Callable[[], None]) -> list[Node]:
        record = self._record
        names = await self._choose(record.placement.get("active", []))
        nodes = [self._nodes[name] for name in names]
        self._require_distinct(nodes)
        for node in nodes:
            alone = len(self._nodes) == 1
            node.address, node.interface = peer_address(self._hosts[node.name], node.facts, alone)
        touched = record.placement.get("touched", {}) | {node.name: node.root for node in nodes}
        self._allowance.hold_free_nodes()
        record.placement = {"active": names, "touched": touched}
        save()
        await on_all(nodes, SshNode.make_folder)
        return list(nodes)

    async def attach(self) -> list[Node]:
        names = self._record.placement.get("active", [])
        problems = await self._reach(names, tolerated=GpuflowError)
        return [self._nodes[name] for name in names if name not in problems]

    async def check(self, after_failure: bool) -> None:
        """All that is known of a host is whether it answers."""

    async def teardown(self) -> None:
        placement = self._record.placement

        async def clean(name: str) -> GpuflowError | None:
            try:
                await self._clean(self._nodes[name])
            except GpuflowError as error:
                return error
            del placement["touched"][name]
            return None

        # One host's trouble must not leave the others as they are.
        errors = [error for error in await on_all(list(placement["touched"]), clean) if error]
        if errors:
            raise type(errors[0])("\n".join(map(str, errors)))

    def close(self) -> None:
        for node in self._nodes.values():
            node.close()

    def _node(self, name: str) -> SshNode:
        config, record = self._config, self._record
        role = Role(config.gpus, config.recipes_of(name), config.allow_install, config.allow_reboot)
        access = config.key, config.known_hosts, config.ssh_config, config.jump
        route = Route(self._hosts[name].host, *access)
        root = record.placement.get("touched", {}).get(name, "")
        return SshNode(name, role, route, config.folder, record.run_id, root)

    async def _choose(self, before: list[str]) -> list[str]:
        """The hosts that were in use, else spares, else after a wait fewer."""
        config, wanted = self._config, self._config.node_count
        slots = before or list(self._nodes)[:wanted]
        spares = [name for name in self._nodes if name not in slots]
        deadline, announced = time.monotonic() + (config.wait_for_node if before else 0), False
        problems = await self._reach(slots)
        while True:
            usable = []
            if problems or len(slots) < wanted:
                absent = await self._reach(spares)
                usable = [name for name in spares if name not in absent]
            # A spare takes the lost host's own place, so that the others keep their shards.
            stand_ins = iter(usable)
            filled = [next(stand_ins, "") if name in problems else name for name in slots]
            chosen = [name for name in (*filled, *stand_ins) if name][:wanted]
            if len(chosen) >= len(slots) or time.monotonic() >= deadline:
                break
            if not announced:
                announced = True
                note(f"Waiting up to {duration(config.wait_for_node)} for {', '.join(problems)}")
            await asyncio.sleep(_POLL_SECONDS)
            problems = await self._reach(list(problems))
        reasons = "\n".join(map(str, problems.values()))
        if len(chosen) < (config.min_nodes or wanted):
            # After a wait, trying again would only wait again.
            raise (GpuflowError if before else Unreachable)(reasons)
        if problems:
            note(f"{reasons}\nGoing on with {count(len(chosen), 'node')}")
        return chosen

    async def _reach(
        self, names: list[str], tolerated: type[GpuflowError] = Unreachable
    ) -> dict[str, GpuflowError]:
        async def reach(name: str) -> GpuflowError | None:
            try:
                await self._nodes[name].reach()
            except tolerated as error:
                return error
            return None

        outcomes = zip(names, await on_all(names, reach), strict=True)
        return {name: error for name, error in outcomes if error}

    def _require_distinct(self, nodes: list[SshNode]) -> None:
        seen: dict[tuple[str, str], str] = {}
        for node in nodes:
            other = seen.setdefault((node.machine, node.folder), node.name)
            if other != node.name:
                raise GpuflowError(f"{other} and {node.name} are the same host. List it once.")

    async def _clean(self, node: SshNode) -> None:
        await node.reach()
        await node.end_processes()
        kilobytes = int(self._config.cache_gb * 1e9 / 1024)
        argv = ["sh", "-s", "--", node.root, self._record.run_id, str(kilobytes)]
        stdin = script("clean_host.sh")
        await run_checked(node, argv, "removing the run's files", stdin=stdin, timeout=BULK_SECONDS)
