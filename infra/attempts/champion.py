"""Brings the job's champion to the nodes, and has it scored on a run's held-out samples."""

from __future__ import annotations

import asyncio
import json
import shutil
import sys
from pathlib import Path
from typing import Any

from gpuflow.core.concurrency import on_all, to_the_end
from gpuflow.core.home import scratch_folder
from gpuflow.core.progress import note
from gpuflow.core.registry.gate import CannotScore
from gpuflow.core.registry.versions import Version
from gpuflow.core.run.run import Run, shard_key
from gpuflow.infra.attempts.cluster import Cluster, agent_archive, agent_path, fetched
from gpuflow.infra.attempts.follow import Follower
from gpuflow.infra.attempts.launch import attempt_dir, begin_attempt, launch
from gpuflow.infra.attempts.programs import champion_dir, scoring_program, trainer_spec
from gpuflow.infra.remote.commands import remove
from gpuflow.infra.remote.local import LocalNode
from gpuflow.infra.remote.node import BULK_SECONDS, Node, Role
from gpuflow.training.formats.shards import SPLITS, Dataset, even_bounds
from gpuflow.training.formats.spec import CHAMPION_SCORES, DATASET, SPEC

_TRANSFERS_PER_NODE = 4


async def send_champion(cluster: Cluster, nodes: list[Node], champion: Version) -> None:
    names = await asyncio.to_thread(cluster.run.store.sizes, champion.folder)

    async def send(node: Node) -> None:
        folder = champion_dir(node)
        await remove(node, folder)
        await on_all(
            names,
            lambda name: cluster.send(node, f"{champion.folder}/{name}", f"{folder}/{name}"),
            _TRANSFERS_PER_NODE,
        )

    await on_all(nodes, send)


async def score_champion(cluster: Cluster, champion: Version) -> dict[str, Any]:
    """For one that was promoted too late to be scored in the launch that trained."""
    dataset = cluster.run.dataset()
    assert dataset is not None
    where = "the nodes" if cluster.nodes else "this machine, as the job has ended"
    note(f"Scoring the new champion, version {champion.version}, on {where}")
    score = _on_nodes if cluster.nodes else _on_this_machine
    scores: dict[str, Any] = json.loads(await score(cluster, champion, dataset))
    return scores


async def _on_nodes(cluster: Cluster, champion: Version, dataset: Dataset) -> bytes:
    nodes = cluster.nodes
    await send_champion(cluster, nodes, champion)
    attempt = begin_attempt(cluster, "evaluate", nodes)
    await launch(cluster, attempt, scoring_program(cluster, attempt, dataset))
    try:
        await Follower(cluster, attempt).follow()
    finally:
        await on_all(nodes, lambda node: node.end_processes())
    async with fetched(nodes[0], f"{attempt_dir(nodes[0], attempt)}/{CHAMPION_SCORES}") as path:
        return path.read_bytes()


async def _on_this_machine(cluster: Cluster, champion: Version, dataset: Dataset) -> bytes:
    with scratch_folder() as folder:
        node = LocalNode(folder, Role())
        await send_champion(cluster, [node], champion)
        await to_the_end(_lay_out, cluster.run, dataset, node)
        alone = ["RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=0"]
        argv = ["env", *alone, f"GLOO_SOCKET_IFNAME={node.interface}", sys.executable]
        ended = await node.run(
            [*argv, agent_path(node), "score", node.folder], timeout=BULK_SECONDS
        )
        if ended.code:
            raise CannotScore(ended.last_lines(3))
        return (folder / CHAMPION_SCORES).read_bytes()


def _lay_out(run: Run, dataset: Dataset, node: Node) -> None:
    folder, shards = Path(node.folder), Path(node.shard_cache)
    shards.mkdir()
    for shard in dataset.test:
        with run.store.fetched(shard_key(shard.name)) as path:
            shutil.copyfile(path, shards / shard.name)
    bounds: dict[str, list[int]] = {s: even_bounds(dataset.samples(s), 1) for s in SPLITS}
    spec = trainer_spec(run, dataset, bounds, node.folder, node.shard_cache)
    (folder / SPEC).write_bytes(spec.dump())
    (folder / DATASET).write_bytes(dataset.dump())
    Path(agent_path(node)).write_bytes(agent_archive())
