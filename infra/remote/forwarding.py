"""Forwards ports of this machine to a node, for TensorBoard or a notebook."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial

from gpuflow.core.errors import BadInput, GpuflowError
from gpuflow.core.progress import note
from gpuflow.infra.remote.node import Reader, Shell, Writer

_READ_BYTES = 1 << 16


@asynccontextmanager
async def forwarding(node: Shell, ports: Mapping[int, int]) -> AsyncIterator[None]:
    """Within the block, lead each port on this machine's loopback to its port on the node."""
    async with AsyncExitStack() as stack:
        for own, theirs in ports.items():
            note(f"http://localhost:{own} leads to port {theirs} of {node.name}")
            if own == theirs and getattr(node, "is_controller", False):
                continue
            try:
                server = await asyncio.start_server(partial(_relay, node, theirs), "127.0.0.1", own)
            except OSError as error:
                raise BadInput(
                    f"--forward: port {own} cannot be used here ({error.strerror}). Choose "
                    f"another, as in --forward {own % 65535 + 1}:{theirs}."
                ) from None
            stack.callback(server.close)
        yield


async def _relay(
    node: Shell, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    with closing(writer), suppress(asyncio.CancelledError):
        try:
            async with node.connect(port) as (their_reader, their_writer):
                pumps = [
                    asyncio.create_task(_pump(*ends))
                    for ends in ((reader, their_writer), (their_reader, writer))
                ]
                try:
                    await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for pump in pumps:
                        pump.cancel()
        except (GpuflowError, OSError) as error:
            note(f"Port {port} of {node.name} cannot be reached: {error}")


async def _pump(reader: Reader, writer: Writer) -> None:
    with suppress(OSError):
        while data := await reader.read(_READ_BYTES):
            writer.write(data)
            await writer.drain()
