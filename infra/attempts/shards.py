"""Gives each node the shards that its ranks need and that it lacks."""

from __future__ import annotations

import asyncio
import re
from typing import Any

from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.progress import Advance, announce, note
from gpuflow.core.run.run import shard_key
from gpuflow.core.store import Store
from gpuflow.core.units import count, size
from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.remote.node import BULK_SECONDS, Node
from gpuflow.training.formats.files import has_checksum
from gpuflow.training.formats.shards import SPLITS, Dataset, Shard, even_bounds, overlapping

TRANSFERS_PER_NODE = 4


class ShardsDamaged(TryAgain):
    """Shards are gone from the store, or were damaged and have been removed. Cut them again."""


def bounds_of(cluster: Cluster, dataset: Dataset) -> dict[str, list[int]]:
    resident = cluster.run.record.resident_samples
    if not resident:
        return {split: even_bounds(dataset.samples(split), cluster.world_size) for split in SPLITS}
    bounds: dict[str, list[int]] = {split: [0] for split in SPLITS}
    for node in cluster.nodes:
        for split, so_far in bounds.items():
            own = even_bounds(resident[node.name][split], cluster.setup(node).processes)
            so_far += [so_far[-1] + bound for bound in own[1:]]
    return bounds


def data_dir(cluster: Cluster, node: Node) -> str:
    """Where the user's program finds its files."""
    if (resident := cluster.run.job.data.on_nodes) is None:
        return f"{node.folder}/data"
    return re.sub(r"\$\{?GPUFLOW_NODE_RANK\b\}?", str(cluster.nodes.index(node)), resident)


def shard_dir(cluster: Cluster, node: Node) -> str:
    """Where the built-in trainer finds its shards."""
    return f"{node.folder}/own-shards" if cluster.run.job.data.on_nodes else node.shard_cache


async def deal_shards(cluster: Cluster, dataset: Dataset) -> None:
    nodes = cluster.nodes
    needed = {node: shards_for(cluster, node, dataset) for node in nodes}
    lacking = await on_all(nodes, lambda node: lacking_on(cluster, node, needed[node]))
    missing = dict(zip(nodes, lacking, strict=True))
    total, sent = sum(map(bytes_of, lacking)), 0

    async def send(node: Node, shard: Shard) -> None:
        nonlocal sent
        try:
            await cluster.send(node, shard_key(shard.name), f"{node.shard_cache}/{shard.name}")
        except FileNotFoundError:
            return
        sent += shard.size
        announce(Advance(sent / total, f"{size(sent)} of {size(total)} sent"))

    async def supply(node: Node) -> list[Shard]:
        if not missing[node]:
            return []
        await require_space(cluster, node, bytes_of(missing[node]))
        left = await fetch_from_bucket(cluster, node, missing[node])
        await on_all(left, lambda shard: send(node, shard), TRANSFERS_PER_NODE)
        return await lacking_on(cluster, node, left) if left else []

    unsound = {shard for shards in await on_all(nodes, supply) for shard in shards}
    if unsound:
        await asyncio.to_thread(_remove_damaged, cluster, unsound)
        raise TryAgain(f"{count(len(unsound), 'shard')} did not reach the nodes whole")
    if dataset.kind == "files":
        await on_all(nodes, lambda node: _unpack(cluster, node, dataset))
    for node, shards in missing.items():
        copied = f"{len(shards)} copied ({size(bytes_of(shards))})" if shards else "none copied"
        note(f"{node.name}: {count(len(needed[node]), 'shard')}, {copied}")


def shards_for(cluster: Cluster, node: Node, dataset: Dataset) -> list[Shard]:
    if dataset.kind == "files":
        held = overlapping(dataset.train, *_file_range(cluster, node, dataset))
    else:
        ranks, bounds, held = cluster.ranks(node), bounds_of(cluster, dataset), []
        for split in SPLITS:
            start, stop = bounds[split][ranks.start], bounds[split][ranks.stop]
            held += overlapping(dataset.shards(split), start, stop)
    return list({shard.name: shard for shard, _ in held}.values())


def _file_range(cluster: Cluster, node: Node, dataset: Dataset) -> tuple[int, int]:
    files = dataset.samples("train")
    if cluster.run.job.data.each_node == "all":
        return 0, files
    bounds, index = even_bounds(files, len(cluster.nodes)), cluster.nodes.index(node)
    return bounds[index], bounds[index + 1]


def bytes_of(shards: list[Shard]) -> int:
    return sum(shard.size for shard in shards)


async def lacking_on(cluster: Cluster, node: Node, shards: list[Shard]) -> list[Shard]:
    request = {"folder": node.shard_cache, "names": [shard.name for shard in shards]}
    names = set(await cluster.ask(node, "lacking", BULK_SECONDS, **request))
    return [shard for shard in shards if shard.name in names]


async def fetch_from_bucket(cluster: Cluster, node: Node, shards: list[Shard]) -> list[Shard]:
    """Have the node download what it can. Returns what has to go through this machine."""
    if node.is_controller:
        return shards
    try:
        urls = await asyncio.to_thread(_urls, cluster.run.store, [shard.name for shard in shards])
    except GpuflowError as error:
        note(f"{node.name}: its shards go through this machine, which cannot sign URLs: {error}")
        return shards
    if not urls:
        return shards
    problem = await cluster.ask(node, "fetch", BULK_SECONDS, folder=node.shard_cache, urls=urls)
    left = await lacking_on(cluster, node, shards)
    if problem and 0 < len(left) < len(shards):
        # The URLs may have expired on the way.
        return await fetch_from_bucket(cluster, node, left)
    if left:
        reason = problem or "some arrived damaged"
        note(f"{node.name} cannot fetch from the bucket ({reason}), so this machine sends the rest")
    else:
        note(f"{node.name} has fetched its shards from the bucket")
    return left


def _urls(store: Store, names: list[str]) -> dict[str, str]:
    if store.location.startswith(("gs://", "gcs://")):
        from gpuflow.core.store.gcs import token_urls

        return token_urls(store.url(shard_key("")), names)
    return {name: url for name in names if (url := store.signed_url(shard_key(name)))}


def parts_for(cluster: Cluster, node: Node, dataset: Dataset) -> list[dict[str, Any]]:
    """Which of the files in its shards the user's program is to see."""
    start, stop = _file_range(cluster, node, dataset)
    return [
        {"name": s.name, "omitted": s.omitted, "start": max(start - at, 0), "stop": stop - at}
        for s, at in overlapping(dataset.train, start, stop)
    ]


async def _unpack(cluster: Cluster, node: Node, dataset: Dataset) -> None:
    parts = parts_for(cluster, node, dataset)
    request = {"shard_dir": node.shard_cache, "parts": parts, "folder": data_dir(cluster, node)}
    await cluster.ask(node, "unpack-files", BULK_SECONDS, **request)


async def require_space(cluster: Cluster, node: Node, needed: int) -> None:
    free = (await cluster.ask(node, "describe", folder=node.shard_cache, modules=[]))["free_bytes"]
    if needed > free:
        raise GpuflowError(
            f"{node.name}: its shards need {size(needed)}, and the disk that holds "
            f"{node.shard_cache} has {size(free)} free. Free some space, or add nodes."
        )


def _remove_damaged(cluster: Cluster, suspects: set[Shard]) -> None:
    store, damaged = cluster.run.store, []
    for shard in suspects:
        with store.fetched(shard_key(shard.name)) as path:
            if not has_checksum(path, shard.sha256):
                damaged.append(store.url(shard_key(shard.name)))
                store.delete(shard_key(shard.name))
    if damaged:
        raise ShardsDamaged(f"The shard {min(damaged)} is missing or damaged")
