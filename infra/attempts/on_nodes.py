"""Indexes `data.on_nodes`: data that already lies partitioned on the hosts, and stays there."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any

from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import GpuflowError
from gpuflow.core.job.schema import Job
from gpuflow.core.job.trainer import check_trainable, preprocessing_for
from gpuflow.core.progress import note
from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.core.run.cluster import NodeSetup
from gpuflow.core.run.run import Run
from gpuflow.core.store import keys
from gpuflow.core.units import count
from gpuflow.infra.attempts.shards import data_dir
from gpuflow.infra.remote.commands import ask
from gpuflow.infra.remote.node import BULK_SECONDS, Node
from gpuflow.infra.targets.machines.runners import shard_dir
from gpuflow.training.formats.files import FormatError, digest_of
from gpuflow.training.formats.parts import Part, join_array_features, join_parts
from gpuflow.training.formats.shards import SPLITS, Dataset, Kind, Shard, Split, interleaved


async def survey_nodes(run: Run, nodes: list[Node], setups: Mapping[str, NodeSetup]) -> None:
    """Have each node index its data for the built-in trainer, and store the joined manifest."""
    surveys = await on_all(
        nodes, lambda n: _survey(n, setups[n.name].python, run.job, nodes.index(n))
    )
    parts = {
        node.name: [Part.from_dict(part) for part in found["parts"]]
        for node, found in zip(nodes, surveys, strict=True)
    }
    if len({found["kind"] for found in surveys}) > 1:
        raise GpuflowError("data.on_nodes: some nodes hold images, and others arrays")
    shards = _shards_by_node(parts)
    dataset = _joined(surveys[0]["kind"], run.job.data.on_nodes or "", parts, shards)
    check_trainable(run.job, dataset)
    preprocessing_for(run.job, dataset)
    if Checkpoints(run.store, run.id).newest() and dataset.version != run.record.data_version:
        raise GpuflowError(f"{dataset.source} has changed since the run began. Start a new run.")
    await asyncio.to_thread(run.store.write, run.key(keys.DATASET), dataset.dump())
    run.record.data_version = dataset.version
    for name, own in shards.items():
        samples: dict[str, int] = {
            split: sum(shard.samples for shard in held) for split, held in own.items()
        }
        run.record.resident_samples[name] = samples
        note(f"{name}: {samples['train']:,} samples to train on, {samples['test']:,} held out")


async def _survey(node: Node, python: str, job: Job, rank: int) -> dict[str, Any]:
    source = data_dir(job.data, rank)
    request = {
        "source": source,
        "folder": shard_dir(node, source),
        "data": job.data.model_dump(),
        "regresses": not job.train.kind.has_classes,
    }
    found: dict[str, Any] = await ask(node, python, "survey", BULK_SECONDS, **request)
    if "problem" in found:
        raise GpuflowError(f"{node.name}: data.on_nodes {source}: {found['problem']}")
    if skipped := found["skipped"]:
        note(
            f"{node.name}: skipped {count(len(skipped), 'unreadable image')}, such as {skipped[0]}"
        )
    return found


def _shards_by_node(parts: dict[str, list[Part]]) -> dict[str, dict[Split, list[Shard]]]:
    holders: dict[Shard, str] = {}
    shards = {}
    for name, own in parts.items():
        held = {at: interleaved(each for part in own for each in part.shards(at)) for at in SPLITS}
        if twin := next((holders[shard] for shard in held["train"] if shard in holders), None):
            raise GpuflowError(
                f"data.on_nodes: {twin} and {name} hold the same training data, where each should "
                "hold its own part. Partition it, or give it as data.source."
            )
        # A test file that several nodes have a copy of counts once.
        shards[name] = {at: [each for each in held[at] if each not in holders] for at in SPLITS}
        holders |= {shard: name for each in held.values() for shard in each}
    return shards


def _joined(
    kind: Kind,
    source: str,
    parts: dict[str, list[Part]],
    shards: dict[str, dict[Split, list[Shard]]],
) -> Dataset:
    """Join the nodes' shards in the nodes' order, so that each node's samples are one range."""
    every = [part for own in parts.values() for part in own]
    in_order = {at: [shard for own in shards.values() for shard in own[at]] for at in SPLITS}
    version = digest_of([shard.sha256 for at in SPLITS for shard in in_order[at]])
    try:
        features = join_array_features(every) if kind == "arrays" else {}
        return join_parts(kind, source, version, every, features).with_shards(in_order)
    except FormatError as error:
        raise GpuflowError(f"data.on_nodes: {error}") from None
