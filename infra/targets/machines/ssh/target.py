"""Takes hosts that the user owns into use, and leaves them as they were found."""

from __future__ import annotations

import asyncio
from functools import cached_property
from typing import Any

from gpuflow.core import clock
from gpuflow.core.concurrency import on_all, try_on_all
from gpuflow.core.errors import GpuflowError, Unreachable
from gpuflow.core.job.schema import Job
from gpuflow.core.job.targets import SshTarget, node_name
from gpuflow.core.progress import note
from gpuflow.core.units import count, duration
from gpuflow.infra.remote.commands import run_checked, script
from gpuflow.infra.remote.connect import Route, peer_address
from gpuflow.infra.remote.node import BULK_SECONDS, Node, Role
from gpuflow.infra.remote.ssh import SshNode
from gpuflow.infra.targets.machines.target import Machines

_POLL_SECONDS = 2.0
# It is one of the run's processes, so the next run ends it before it can do anything.
_LATER = """
seconds=$1 script=$2 && shift 2
{ trap '' HUP && sleep "$seconds" && sh -c "$script" sh "$@"; } </dev/null >/dev/null 2>&1 &
"""


class SshHosts(Machines):
    """The state lists the `active` hosts, and our folder on each host that was `touched`."""

    # Set by `provision`.
    _config: SshTarget

    async def provision(self, job: Job, config: SshTarget) -> list[Node]:
        self._config = config
        self._use([])
        names = await self._choose(config, self._cluster.state.get("active", []))
        nodes = [self._hosts[name] for name in names]
        self._require_distinct(nodes)
        self._cluster.state["active"] = names
        await self._take(nodes)
        return self._use(nodes)

    async def find_more_nodes(self, unfit: list[Node]) -> list[Node]:
        in_use = [self._hosts[node.name] for node in self._nodes]
        others = [name for name, host in self._hosts.items() if host not in (*in_use, *unfit)]
        async for _ in clock.Polls(_POLL_SECONDS):
            absent = await self._reach(others)
            if new := [self._hosts[name] for name in others if name not in absent]:
                break
        new = new[: self._config.node_count - len(in_use)]
        self._require_distinct([*in_use, *new])
        await self._take(new)
        return list(new)

    def admit(self, new: list[Node]) -> list[Node]:
        self._cluster.state["active"] = [node.name for node in (*self._nodes, *new)]
        return super().admit(new)

    async def _take(self, nodes: list[SshNode]) -> None:
        config, state, hosts = self._config, self._cluster.state, self._config.named_hosts()
        allowed, is_alone = (config.allow_install, config.allow_reboot), len(hosts) == 1
        for node in nodes:
            node.role = Role(config.gpus, config.recipes_of(node.name), *allowed)
            node.address, node.interface = peer_address(hosts[node.name], node.facts, is_alone)
        state["touched"] = state.get("touched", {}) | {node.name: node.root for node in nodes}
        self._owner.save()
        await on_all(nodes, SshNode.make_folder)

    async def attach(self) -> list[Node]:
        names = self._cluster.state.get("active", [])
        problems = await self._reach(names, tolerated=GpuflowError)
        return [self._hosts[name] for name in names if name not in problems]

    async def keep_until(self, nodes: list[Node], deadline: float) -> None:
        async def clean_later(node: Node) -> None:
            argv = ["sh", "-c", _LATER, "sh", f"{deadline - clock.now():.0f}"]
            argv += [script("clean_host.sh").decode(), *self._cleaning(self._hosts[node.name])]
            await run_checked(node, argv, "setting the time to remove the run's files")

        await on_all(nodes, clean_later)

    async def teardown(self) -> None:
        errors = await try_on_all(list(self._cluster.state.get("touched", {})), self._clean)
        if first := next(iter(errors.values()), None):
            raise type(first)("\n".join(map(str, errors.values())))

    def close(self) -> None:
        super().close()
        for node in self._hosts.values():
            node.close()

    @cached_property
    def _hosts(self) -> dict[str, SshNode]:
        cluster = self._cluster
        return _nodes_of(cluster.settings, cluster.id, cluster.state.get("touched", {}))

    async def _choose(self, config: SshTarget, before: list[str]) -> list[str]:
        """Choose the hosts: those in use before, else spares, else fewer, else after a wait."""
        wanted = config.node_count
        slots = before or list(self._hosts)[:wanted]
        spares = [name for name in self._hosts if name not in slots]
        deadline, announced = clock.monotonic() + (config.wait_for_node if before else 0), False
        problems = await self._reach(slots)
        while True:
            usable = []
            if problems or len(slots) < wanted:
                absent = await self._reach(spares)
                usable = [name for name in spares if name not in absent]
            # A spare takes the lost host's own place, so that the others keep their shards.
            replacements = iter(usable)
            filled = [next(replacements, "") if name in problems else name for name in slots]
            chosen = [name for name in (*filled, *replacements) if name][:wanted]
            # A run that detaches has nobody to grow it back, and so waits for all.
            enough = len(slots) if self._cluster.detaches else min(len(slots), config.fewest_nodes)
            if len(chosen) >= enough or clock.monotonic() >= deadline:
                break
            if not announced:
                announced = True
                note(f"Waiting up to {duration(config.wait_for_node)} for {', '.join(problems)}")
            await asyncio.sleep(_POLL_SECONDS)
            problems = await self._reach(list(problems))
        reasons = "\n".join(map(str, problems.values()))
        if len(chosen) < config.fewest_nodes:
            # After a wait, trying again would only wait again.
            raise (GpuflowError if before else Unreachable)(reasons)
        if problems:
            note(f"{reasons}\nGoing on with {count(len(chosen), 'node')}")
        return chosen

    async def _reach(
        self, names: list[str], tolerated: type[GpuflowError] = Unreachable
    ) -> dict[str, GpuflowError]:
        return await try_on_all(names, lambda name: self._hosts[name].reach(), tolerated)

    def _require_distinct(self, nodes: list[SshNode]) -> None:
        seen: dict[tuple[str, str], str] = {}
        for node in nodes:
            other = seen.setdefault((node.machine, node.folder), node.name)
            if other != node.name:
                raise GpuflowError(f"{other} and {node.name} are the same host. List it once.")

    async def _clean(self, name: str) -> None:
        await (node := self._hosts[name]).reach()
        await node.end_processes()
        argv, stdin = ["sh", "-s", "--", *self._cleaning(node)], script("clean_host.sh")
        await run_checked(node, argv, "removing the run's files", stdin=stdin, timeout=BULK_SECONDS)
        del self._cluster.state["touched"][name]

    def _cleaning(self, node: SshNode) -> list[str]:
        """Return the arguments of clean_host.sh."""
        kilobytes = int(self._cluster.settings["cache_gb"] * 1e9 / 1024)
        return [node.root, self._cluster.id, str(kilobytes)]


async def reach_all(config: SshTarget) -> dict[str, GpuflowError]:
    """Connect to all hosts, and return the error of each that cannot be used."""
    nodes = _nodes_of(config.model_dump(mode="json"), "check", {})
    try:
        return await try_on_all(list(nodes), lambda name: nodes[name].reach())
    finally:
        for node in nodes.values():
            node.close()


def _nodes_of(
    settings: dict[str, Any], cluster_id: str, roots: dict[str, str]
) -> dict[str, SshNode]:
    access = [settings[key] for key in ("key", "known_hosts", "ssh_config", "jump")]
    logins = (host["host"] for each in (settings, *settings["groups"]) for host in each["hosts"])
    routes = {node_name(login): Route(login, *access) for login in logins}
    return {
        name: SshNode(name, Role(), route, settings["folder"], cluster_id, roots.get(name, ""))
        for name, route in routes.items()
    }
