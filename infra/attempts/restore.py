"""Puts the newest whole checkpoint where the next attempt will find it."""

from __future__ import annotations

import asyncio

from gpuflow.core.concurrency import on_all
from gpuflow.core.progress import note
from gpuflow.core.run.record import Attempt
from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.attempts.launch import attempt_dir
from gpuflow.infra.attempts.programs import checkpoint_dir
from gpuflow.infra.remote.commands import remove
from gpuflow.infra.remote.node import Node
from gpuflow.training.formats.checkpoint_store import StoredCheckpoint
from gpuflow.training.formats.checkpoints import SavedFile
from gpuflow.training.formats.commits import files_for_ranks, files_for_script, heir_of
from gpuflow.training.formats.spec import RESTORE

_TRANSFERS_PER_NODE = 4


async def restore_for_trainer(cluster: Cluster, attempt: Attempt) -> int:
    """Returns how many ranks wrote the checkpoint, or 0 if there is none."""
    generation = await _newest_whole(cluster)
    if generation is None:
        return 0

    async def restore(node: Node) -> None:
        wanted = files_for_ranks(generation.checkpoint, cluster.ranks(node), cluster.world_size)
        await _send(cluster, node, generation, wanted, f"{attempt_dir(node, attempt)}/{RESTORE}")

    await on_all(cluster.nodes, restore)
    return len(generation.checkpoint.files)


async def restore_for_script(cluster: Cluster, attempt: Attempt) -> None:
    generation = await _newest_whole(cluster)
    files = generation.checkpoint.files if generation else []

    async def restore(node: Node) -> None:
        index, folder = cluster.nodes.index(node), checkpoint_dir(node)
        wanted = files_for_script(files, index)
        await remove(node, folder)
        if generation:
            await _send(cluster, node, generation, wanted, folder)
        own = [file.path for file in wanted if heir_of(file, len(cluster.nodes)) == index]
        await cluster.ask(node, "adopt", attempt=attempt_dir(node, attempt), folder=folder, own=own)

    await on_all(cluster.nodes, restore)


async def _newest_whole(cluster: Cluster) -> StoredCheckpoint | None:
    generation = await asyncio.to_thread(cluster.run.checkpoints.newest_complete)
    if generation is not None:
        note(f"Continuing from {generation}")
    elif cluster.run.record.trainings > 1:
        note("There is no whole checkpoint yet, so training starts from the beginning")
    return generation


async def _send(
    cluster: Cluster, node: Node, generation: StoredCheckpoint, files: list[SavedFile], folder: str
) -> None:
    await on_all(
        files,
        lambda file: cluster.send(node, generation.key(file), f"{folder}/{file.path}"),
        _TRANSFERS_PER_NODE,
    )
