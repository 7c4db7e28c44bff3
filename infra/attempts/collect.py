"""Carries whole checkpoints from the nodes to the store while training goes on."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import NoReturn

from gpuflow.core.concurrency import on_all, to_the_end
from gpuflow.core.errors import Displaced, GpuflowError
from gpuflow.core.progress import note
from gpuflow.core.run.record import Attempt
from gpuflow.core.units import size
from gpuflow.infra.attempts.cluster import Cluster, fetched
from gpuflow.infra.remote.node import Node
from gpuflow.training.formats.checkpoints import CLAIM, SavedFile
from gpuflow.training.formats.commits import Commit, ScriptSaves, TrainerSaves
from gpuflow.training.formats.events import Event
from gpuflow.training.formats.files import FormatError

_POLL_SECONDS = 0.1
_RETRY_SECONDS = 5.0
_TRANSFERS = 8


class Collector:
    def __init__(self, cluster: Cluster, attempt: Attempt, is_script: bool) -> None:
        self._cluster, self._attempt = cluster, attempt
        self._checkpoints = cluster.run.checkpoints
        self._stored = self._checkpoints.newest()
        self._saves = ScriptSaves(len(attempt.nodes)) if is_script else TrainerSaves(attempt.ranks)
        self._heard: dict[int, Node] = {}

    def hear(self, node: Node, event: Event) -> None:
        number = self._attempt.nodes.index(node.name)
        self._heard[number] = node
        self._saves.hear(number, event)

    @property
    def stored_step(self) -> int:
        return (self._stored.checkpoint.step or 0) if self._stored else 0

    async def keep_collecting(self) -> NoReturn:
        while True:
            collected = await self.collect()
            await asyncio.sleep(_POLL_SECONDS if collected else _RETRY_SECONDS)

    async def collect(self, ended: bool = False, succeeded: bool = False) -> bool:
        """Store the newest checkpoint if it is new. A failure is told, and ends nothing."""
        offer = self._saves.next_commit(
            self._stored.checkpoint if self._stored else None, ended, succeeded
        )
        if offer is None or self._has(offer):
            return True
        held = {(self._heard[number], folder) for number, folder in offer.sources.values()}
        try:
            await on_all(held, lambda at: at[0].run(["touch", f"{at[1]}/{CLAIM}"]))
            await self._store(offer)
        except Displaced:
            raise
        except (GpuflowError, FormatError, OSError) as error:
            note(f"A checkpoint could not be stored: {error}")
        # Even after a failure, or an outage of the store would fill the nodes' disks with claims.
        with suppress(GpuflowError):
            await on_all(held, lambda at: at[0].run(["rm", "-f", f"{at[1]}/{CLAIM}"]))
        return self._has(offer)

    def _has(self, offer: Commit) -> bool:
        return self._stored is not None and self._stored.checkpoint == offer.checkpoint

    async def _store(self, offer: Commit) -> None:
        checkpoints, previous = self._checkpoints, self._stored
        generation = await asyncio.to_thread(checkpoints.begin, offer.checkpoint)

        async def carry(file: SavedFile) -> None:
            if await to_the_end(checkpoints.carry_over, previous, generation, file):
                return
            if file.owner not in offer.sources:
                raise FormatError(f"{file.path} has gone from the previous checkpoint")
            number, folder = offer.sources[file.owner]
            async with fetched(self._heard[number], f"{folder}/{file.path}") as path:
                await to_the_end(checkpoints.add, generation, file, path)

        await on_all(offer.checkpoint.files, carry, _TRANSFERS)
        await asyncio.to_thread(self._cluster.run.lease.confirm)
        await to_the_end(checkpoints.finish, generation)
        self._stored = generation
        total = sum(file.size for file in offer.checkpoint.files)
        note(f"Stored {generation} ({size(total)})")
