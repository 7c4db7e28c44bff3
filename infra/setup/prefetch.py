"""Sends a node its shards while its driver is being installed."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import GpuflowError
from gpuflow.core.progress import note
from gpuflow.core.run.run import shard_key
from gpuflow.core.units import count, size
from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.attempts.shards import (
    TRANSFERS_PER_NODE,
    bytes_of,
    fetch_from_bucket,
    lacking_on,
    require_space,
    shards_for,
)
from gpuflow.infra.remote.node import Node
from gpuflow.training.formats.shards import SPLITS, Dataset, Shard, even_bounds, overlapping

# A node that downloads is asked for so much at a time, which is the most that a reboot waits for.
_BYTES_PER_FETCH = 1 << 30


async def send_ahead(cluster: Cluster, node: Node, is_installing: Callable[[], bool]) -> None:
    """Only a head start: the shard stage checks what has arrived, and deals with any trouble."""
    if not is_installing() or (dataset := cluster.run.dataset()) is None:
        return
    if cluster.run.job.data.on_nodes:
        return
    sent: list[Shard] = []

    async def send(shard: Shard) -> None:
        if is_installing():
            await cluster.send(node, shard_key(shard.name), f"{node.shard_cache}/{shard.name}")
            sent.append(shard)

    try:
        wanted = await lacking_on(cluster, node, _likely_shards(cluster, node, dataset))
        # Twice over, so that the driver still has room.
        await require_space(cluster, node, 2 * bytes_of(wanted))
        while wanted and is_installing():
            totals = accumulate(shard.size for shard in wanted)
            batch = wanted[: max(1, sum(total <= _BYTES_PER_FETCH for total in totals))]
            left = await fetch_from_bucket(cluster, node, batch)
            sent += set(batch) - set(left)
            await on_all(left, send, TRANSFERS_PER_NODE)
            wanted = wanted[len(batch) :]
    except (GpuflowError, FileNotFoundError) as error:
        note(f"{node.name}: its other shards wait for the shard stage: {error}")
    if sent:
        note(f"{node.name}: {count(len(sent), 'shard')} sent ahead ({size(bytes_of(sent))})")


def _likely_shards(cluster: Cluster, node: Node, dataset: Dataset) -> list[Shard]:
    """With no driver the GPUs are not counted yet, so nodes are taken to be alike unless said."""
    if dataset.kind == "files":
        return shards_for(cluster, node, dataset)
    ranks = [0, *accumulate(each.role.gpus or 1 for each in cluster.nodes)]
    index, held = cluster.nodes.index(node), []
    for split in SPLITS:
        bounds = even_bounds(dataset.samples(split), ranks[-1])
        held += overlapping(dataset.shards(split), bounds[ranks[index]], bounds[ranks[index + 1]])
    return list({shard.name: shard for shard, _ in held}.values())
