"""Connects to one node's runner, to receive its events and its calls to the store.

While it is broken, the events come from the store, if the node writes them there.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from gpuflow.core import clock
from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.errors import GpuflowError, NodeLost, TryAgain, Unreachable
from gpuflow.core.progress import note
from gpuflow.infra.remote.commands import runner_path
from gpuflow.infra.remote.node import Node, Reader, Writer
from gpuflow.infra.remote.relay import RelayServer
from gpuflow.training.formats.events import Event, JournalParser, json_line
from gpuflow.training.formats.launch import attempt_folder
from gpuflow.training.formats.reports import ReportReader

_RECONNECT_SECONDS = 1.0
# The other end speaks every second.
_SILENCE_SECONDS = 60.0
_READ_BYTES = 1 << 18


class Link:
    def __init__(
        self,
        number: int,
        relay: RelayServer,
        report: ReportReader,
        on_event: Callable[[Event], None],
    ) -> None:
        self._number, self._relay, self.report, self._on_event = number, relay, report, on_event
        self.is_connected = self.has_caught_up = False
        # The runner is gone, and all its events have been read.
        self.is_over = False

    async def follow(
        self, node: Node, python: str, is_lost: Callable[[float], Awaitable[bool]]
    ) -> None:
        """Follow the runner until it ends.

        `is_lost` decides if a silence means a lost node. The node trains on without us, so a broken
        connection alone ends nothing.
        """
        heard_at, has_complained = clock.monotonic(), False
        while not self.is_over:
            try:
                await self._connect(node, python)
            except TryAgain as error:
                if self.is_connected:
                    heard_at, has_complained = clock.monotonic(), False
                if not has_complained:
                    note(f"{error}. Reconnecting.")
                has_complained, self.is_connected = True, False
                if await self._may_be_alive():
                    heard_at = clock.monotonic()
                elif await is_lost(clock.monotonic() - heard_at):
                    raise NodeLost(str(error)) from None
            finally:
                self.is_connected = False
            await asyncio.sleep(0 if self.is_over else _RECONNECT_SECONDS)

    async def follow_in_store(
        self, name: str, is_lost: Callable[[float], Awaitable[bool]], seconds_apart: float
    ) -> None:
        """Follow a runner through the store, for a node to which we have no connection."""
        heard_at = clock.monotonic()
        while True:
            if await self._may_be_alive():
                heard_at = clock.monotonic()
            elif await is_lost(clock.monotonic() - heard_at):
                raise NodeLost(f"{name} has stopped writing to the store")
            if self.is_over:
                return
            await asyncio.sleep(seconds_apart)

    async def read_store(self) -> bool:
        """Pass on the node's new events in the store. Return whether there is a new heartbeat."""
        before = self.report.heartbeat

        def read() -> None:
            # In the thread, so that a cancel cannot drop events that count as read.
            for event in self.report.read_events():
                self._on_event(event)

        await to_thread_shielded(read)
        self.has_caught_up |= self.report.heartbeat is not None
        self.is_over |= self.report.has_ended
        return self.report.heartbeat != before

    async def _may_be_alive(self) -> bool:
        try:
            return await self.read_store()
        except GpuflowError:
            # It may well be we who are cut off.
            return True

    async def _connect(self, node: Node, python: str) -> None:
        folder = attempt_folder(node.folder, self._number)
        argv = [python, runner_path(node), "connect", folder, str(self.report.offset)]
        async with node.stream(argv) as (reader, writer):
            try:
                async with asyncio.TaskGroup() as answers:
                    async for call in self._calls(node, reader):
                        answers.create_task(self._answer(node, call, writer))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        # A node that cannot even start the other end has no runner.
        self.is_over |= not self.is_connected

    async def _calls(self, node: Node, reader: Reader) -> AsyncIterator[Event]:
        """Yield the runner's calls to the store, and pass its events on."""
        parser = JournalParser()
        while not self.is_over:
            try:
                if not (data := await asyncio.wait_for(reader.read(_READ_BYTES), _SILENCE_SECONDS)):
                    return
            except TimeoutError:
                raise Unreachable(f"{node.name} has gone silent") from None
            for message in filter(lambda each: isinstance(each, dict), parser.feed(data)):
                if "method" in message:
                    yield message
                elif "events" in message:
                    for event in message["events"]:
                        self._on_event(event)
                    self.report.offset, self.is_over = message["offset"], message["is_over"]
                    self.is_connected = True
                    self.has_caught_up |= message["is_current"]

    async def _answer(self, node: Node, call: Event, writer: Writer) -> None:
        reply = await self._relay.answer(node, call)
        with suppress(OSError):
            writer.write(json_line(reply))
