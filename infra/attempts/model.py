"""Moves the model between the nodes and the store."""

from __future__ import annotations

import asyncio
from pathlib import PurePosixPath

from gpuflow.core.concurrency import on_all, to_the_end
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.job.schema import runs_own_program
from gpuflow.core.job.trainer import architecture_for, preprocessing_for
from gpuflow.core.progress import note
from gpuflow.core.run.run import CODE, MODEL, Run
from gpuflow.core.units import count
from gpuflow.infra.attempts.cluster import Cluster, fetched
from gpuflow.infra.attempts.programs import output_dir
from gpuflow.infra.remote.node import BULK_SECONDS, Node
from gpuflow.infra.setup.environment import code_dir
from gpuflow.training.formats.files import has_checksum
from gpuflow.training.formats.model import (
    DESCRIPTION,
    ModelDescription,
    join_outputs,
    written_since,
)

_TRANSFERS = 8


def model_key(run: Run, name: str) -> str:
    return run.key(f"{MODEL}/{name}")


def is_model_stored(run: Run) -> bool:
    return run.store.read(model_key(run, DESCRIPTION)) is not None


async def store_model(cluster: Cluster) -> None:
    """Gather all nodes' output. The description goes last, and so marks the folder as whole."""
    run = cluster.run
    nodes = {node.name: node for node in cluster.nodes}
    listed = await on_all(cluster.nodes, lambda node: list_files(cluster, node, output_dir(node)))
    listings = dict(zip(nodes, listed, strict=True))
    files = {
        name: (nodes[at], f"{output_dir(nodes[at])}/{path}", listings[at][path])
        for name, (at, path) in join_outputs(listings, note).items()
    }
    if not files and runs_own_program(run.job):
        files = await _written_in_workdir(cluster)
    await asyncio.to_thread(run.store.delete, run.key(MODEL))
    await on_all(files, lambda name: store_file(cluster, name, *files[name]), _TRANSFERS)
    await asyncio.to_thread(
        run.store.write, model_key(run, DESCRIPTION), describe_model(run).dump()
    )
    run.record.model = run.store.url(run.key(MODEL))
    note(f"Stored the model, {count(len(files), 'file')}")


async def send_model(cluster: Cluster, node: Node) -> None:
    """Make the node's output folder hold all of the stored model."""
    run = cluster.run
    names = await asyncio.to_thread(run.store.sizes, run.key(MODEL))
    lacking = names.keys() - (await list_files(cluster, node, output_dir(node))).keys()
    await on_all(
        lacking - {DESCRIPTION},
        lambda name: cluster.send(node, model_key(run, name), f"{output_dir(node)}/{name}"),
        _TRANSFERS,
    )


async def list_files(cluster: Cluster, node: Node, folder: str) -> dict[str, str]:
    listing: dict[str, str] = await cluster.ask(node, "list", BULK_SECONDS, folder=folder)
    for name in listing:
        # A node's word decides where we write in the store.
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise GpuflowError(f"{node.name} lists a file outside {folder}: {name}")
    return listing


async def store_file(cluster: Cluster, name: str, node: Node, remote: str, sha256: str) -> None:
    if name == DESCRIPTION:
        name = f"{node.name}/{name}"
    async with fetched(node, remote) as path:
        if not await to_the_end(has_checksum, path, sha256):
            raise TryAgain(f"{node.name}: {remote} changed while it was being copied")
        await to_the_end(cluster.run.store.upload, path, model_key(cluster.run, name))


async def _written_in_workdir(cluster: Cluster) -> dict[str, tuple[Node, str, str]]:
    run, node = cluster.run, cluster.nodes[0]
    archive = await asyncio.to_thread(run.store.read, run.key(CODE)) or b""
    written = written_since(archive, await list_files(cluster, node, code_dir(node)))
    files = {name: (node, f"{code_dir(node)}/{name}", sha256) for name, sha256 in written.items()}
    kept = f", so the model is what {node.name} wrote in its working folder" if files else ""
    note(f"Nothing was written to $GPUFLOW_OUTPUT_DIR{kept}")
    return files


def describe_model(run: Run) -> ModelDescription:
    dataset = run.dataset()
    known = run.id, run.record.job, run.record.data_version
    if dataset is None or runs_own_program(run.job):
        return ModelDescription(*known)
    preprocessing = preprocessing_for(run.job, dataset)
    architecture = architecture_for(run.job, dataset, preprocessing)
    return ModelDescription(*known, architecture, dataset.classes, preprocessing)
