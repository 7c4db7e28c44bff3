"""The connection to one node's runner, which brings its events and its calls to the store."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from gpuflow.core.errors import NodeLost, TryAgain, Unreachable
from gpuflow.core.progress import note
from gpuflow.infra.remote.commands import runner_path
from gpuflow.infra.remote.node import Node, Reader, Writer
from gpuflow.infra.remote.relay import Relay
from gpuflow.training.formats.events import Event, JournalParser, json_line
from gpuflow.training.formats.launch import attempt_folder

_RECONNECT_SECONDS = 1.0
# The other end speaks every second.
_SILENCE_SECONDS = 60.0
_READ_BYTES = 1 << 18


class Link:
    def __init__(self, number: int, relay: Relay, on_event: Callable[[Event], None]) -> None:
        self._number, self._relay, self._on_event = number, relay, on_event
        # How much of the node's journal has been read.
        self.offset = 0
        self.is_connected = self.has_caught_up = False
        # The runner is gone, and all its events have been read.
        self.is_over = False

    async def follow(self, node: Node, python: str, patience: Callable[[], float]) -> None:
        """Until the runner ends. Raises NodeLost after `patience` seconds out of reach.

        The node trains on without us, so a broken connection alone ends nothing.
        """
        heard_at, has_complained = time.monotonic(), False
        while not self.is_over:
            try:
                await self._connect(node, python)
            except TryAgain as error:
                if self.is_connected:
                    heard_at, has_complained = time.monotonic(), False
                if time.monotonic() - heard_at > patience():
                    raise NodeLost(str(error)) from None
                if not has_complained:
                    note(f"{error}. Reconnecting.")
                has_complained = True
            finally:
                self.is_connected = False
            await asyncio.sleep(0 if self.is_over else _RECONNECT_SECONDS)

    async def _connect(self, node: Node, python: str) -> None:
        folder = attempt_folder(node.folder, self._number)
        argv = [python, runner_path(node), "connect", folder, str(self.offset)]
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
        """Yields the runner's calls to the store, and passes its events on."""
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
                    self.offset, self.is_over = message["offset"], message["is_over"]
                    self.is_connected = True
                    self.has_caught_up |= message["is_current"]

    async def _answer(self, node: Node, call: Event, writer: Writer) -> None:
        reply = await self._relay.answer(node, call)
        with suppress(OSError):
            writer.write(json_line(reply))
