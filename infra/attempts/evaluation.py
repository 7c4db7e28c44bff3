"""Runs the user's evaluation script on the first node."""

from __future__ import annotations

from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import GpuflowError
from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.attempts.follow import Follower
from gpuflow.infra.attempts.launch import begin_attempt, launch
from gpuflow.infra.attempts.model import list_files, send_model, store_file
from gpuflow.infra.attempts.programs import evaluation_program, output_dir
from gpuflow.infra.attempts.training import make_folders
from gpuflow.infra.remote.commands import remove
from gpuflow.training.formats.model import METRICS


async def run_evaluation_script(cluster: Cluster) -> None:
    """What it writes or changes in the output folder joins the stored model."""
    node = cluster.nodes[0]
    folder = output_dir(node)
    await make_folders(cluster, node)
    await send_model(cluster, node)
    # The training script's own scores must not pass for this one's.
    await remove(node, f"{folder}/{METRICS}")
    before = await list_files(cluster, node, folder)
    attempt = begin_attempt(cluster, "evaluate", [node])
    await launch(cluster, attempt, evaluation_program(cluster))
    try:
        await Follower(cluster, attempt).follow()
    finally:
        await node.end_processes()
    after = await list_files(cluster, node, folder)
    if METRICS not in after:
        raise GpuflowError(f"evaluate.script did not write {METRICS} in $GPUFLOW_OUTPUT_DIR")
    await on_all(
        after.items() - before.items(),
        lambda file: store_file(cluster, file[0], node, f"{folder}/{file[0]}", file[1]),
    )
