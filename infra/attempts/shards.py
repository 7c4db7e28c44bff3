"""Decides which samples each rank trains on, and so which shards each node needs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

from gpuflow.core.job.data import Data
from gpuflow.core.store import Store, keys
from gpuflow.training.formats.files import has_checksum
from gpuflow.training.formats.launch import NodeShare
from gpuflow.training.formats.shards import SPLITS, Dataset, Shard, Split, even_bounds, overlapping

# For each split, where each rank's samples begin, and where the last one's end.
Bounds = dict[str, list[int]]


def bounds_of(
    dataset: Dataset, gpus: Mapping[str, int], resident: Mapping[str, Mapping[str, int]]
) -> Bounds:
    """Divide the samples among the ranks. With data.on_nodes, `resident` counts each node's."""
    if not resident:
        ranks = sum(each or 1 for each in gpus.values())
        return {split: even_bounds(dataset.samples(split), ranks) for split in SPLITS}
    bounds: Bounds = {split: [0] for split in SPLITS}
    for name, count in gpus.items():
        for split, so_far in bounds.items():
            own = even_bounds(resident[name].get(split, 0), count or 1)
            so_far += [so_far[-1] + bound for bound in own[1:]]
    return bounds


def shares_of(
    dataset: Dataset | None, data: Data, gpus: Mapping[str, int], splits: Iterable[Split]
) -> list[NodeShare]:
    first_ranks, shares = [0, *accumulate(each or 1 for each in gpus.values())], []
    for index, (name, count) in enumerate(gpus.items()):
        held, parts = [], None
        if dataset and dataset.kind == "files":
            files = even_bounds(dataset.samples("train"), len(gpus))
            start, stop = (0, files[-1]) if data.each_node == "all" else files[index : index + 2]
            held = overlapping(dataset.train, start, stop)
            parts = [_rows(shard, start - first, stop - first) for shard, first in held]
        elif dataset and not data.on_nodes:
            for split in splits:
                bounds = even_bounds(dataset.samples(split), first_ranks[-1])
                start, stop = bounds[first_ranks[index]], bounds[first_ranks[index + 1]]
                held += overlapping(dataset.shards(split), start, stop)
        sizes = {shard.name: shard.size for shard, _ in held}
        shards, place = (list(sizes), sum(sizes.values())), (index, len(gpus))
        shares.append(NodeShare(name, count, *shards, parts, data_dir(data, index), *place))
    return shares


def _rows(shard: Shard, start: int, stop: int) -> dict[str, Any]:
    return {"name": shard.name, "omitted": shard.omitted, "start": max(start, 0), "stop": stop}


def data_dir(data: Data, node_rank: int) -> str | None:
    """Return the folder that data.on_nodes names for that node, if the job sets it."""
    return data.on_nodes and re.sub(r"\$\{?GPUFLOW_NODE_RANK\b\}?", str(node_rank), data.on_nodes)


def remove_damaged(store: Store, suspects: Iterable[str]) -> bool:
    """Delete the suspect shards that are damaged in the store.

    Return whether any must be remade.
    """
    is_any = False
    for name in suspects:
        with store.fetched(keys.shard(name)) as path:
            if not has_checksum(path, name.partition(".")[0]):
                store.delete(keys.shard(name))
                is_any = True
    return is_any
