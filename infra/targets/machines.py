"""What all targets with machines share: the controller starts a runner on each, and follows it."""

from __future__ import annotations

from collections.abc import Sequence

from gpuflow.core.concurrency import on_all, to_the_end, try_on_all
from gpuflow.core.errors import GpuflowError
from gpuflow.core.store import keys
from gpuflow.infra.remote.commands import put_runner, remove
from gpuflow.infra.remote.node import Node
from gpuflow.infra.targets.base import Events, Status, Target
from gpuflow.infra.targets.runners import POLL_SECONDS, Runners
from gpuflow.training.formats.events import JOURNAL
from gpuflow.training.formats.launch import LAUNCH, Launch, attempt_folder


class Machines(Target):
    """A subclass supplies the machines, and hands them to `_use`."""

    poll_seconds = POLL_SECONDS
    _nodes: Sequence[Node] = ()
    _runners: Runners | None = None

    def gpus_by_node(self) -> dict[str, int]:
        return {node.name: len(self._cluster.setups[node.name].gpus) for node in self._nodes}

    async def submit(self, launch: Launch, secrets: dict[str, str]) -> None:
        self._attempt.addresses = {node.name: node.address for node in self._nodes}
        self._owner.save()
        self._runners = self._runners_of(launch)
        await self._runners.start(list(self._nodes), self._attempt.addresses, secrets)

    async def status(self) -> Status:
        self._runners = self._runners or self._runners_of(await self._stored_launch())
        return await self._runners.status(list(self._nodes))

    async def cancel(self) -> Events:
        runners, self._runners = self._runners, None
        events = runners.take_events() if runners else []
        if runners:
            runners.disconnect()
        nodes = [n for n in self._nodes or await self.attach() if n.name in self._attempt.addresses]
        # If one is out of reach, the other nodes' saves can still be stored.
        unreached = await try_on_all(nodes, lambda node: node.end_processes())
        nodes = [node for node in nodes if node not in unreached]
        if self._attempt.purpose == "train" and not (runners and runners.is_saved):
            runners = self._runners_of(runners.launch if runners else await self._stored_launch())
            events += await self._salvage(runners, nodes)
        if runners and runners.is_saved:
            await try_on_all(nodes, lambda node: remove(node, self._folder_on(node)))
        return events

    def close(self) -> None:
        self._use([])

    def _use(self, nodes: Sequence[Node]) -> list[Node]:
        if self._runners:
            self._runners.disconnect()
        self._nodes = nodes
        return list(nodes)

    def _runners_of(self, launch: Launch) -> Runners:
        return Runners(launch, self._cluster.setups, self._store, self._owner.confirm)

    async def _stored_launch(self) -> Launch:
        key = f"{keys.attempt(self._cluster.id, self._attempt.number)}/{LAUNCH}"
        if (data := await to_the_end(self._store.read, key)) is None:
            raise GpuflowError(f"{self._store.url(key)} is missing from the store")
        return Launch.load(data)

    def _folder_on(self, node: Node) -> str:
        return attempt_folder(node.folder, self._attempt.number)

    async def _salvage(self, runners: Runners, nodes: list[Node]) -> Events:
        """New runners store what the old ones have left on disk, even after a reboot."""
        ranked = [n for share in runners.launch.nodes for n in nodes if n.name == share.name]
        tests = await on_all(ranked, lambda n: n.run(["ls", f"{self._folder_on(n)}/{JOURNAL}"]))
        if not (holders := [n for n, test in zip(ranked, tests, strict=True) if not test.code]):
            return []
        # The archive there may be that of an earlier release.
        await on_all(holders, put_runner)
        await runners.start(holders, self._attempt.addresses, {}, salvage=True)
        return (await runners.follow(holders)).events
