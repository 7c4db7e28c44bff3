"""Scores a champion that was promoted too late to be scored by the attempt that trained."""

from __future__ import annotations

import asyncio
import json
from dataclasses import replace
from typing import Any

from gpuflow.core import clock
from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.job.targets import LocalTarget
from gpuflow.core.registry.versions import Version
from gpuflow.core.run.cluster import ClusterRecord, NodeSetup
from gpuflow.core.run.run import Run
from gpuflow.core.torch_environment import python_with
from gpuflow.infra.attempts.follow import Follower
from gpuflow.infra.attempts.launch import needed_modules, next_launch
from gpuflow.infra.remote.commands import put_runner
from gpuflow.infra.remote.node import BULK_SECONDS
from gpuflow.infra.targets.base import Owner
from gpuflow.infra.targets.registry import backend_of
from gpuflow.training.formats.launch import report_key
from gpuflow.training.formats.spec import CHAMPION_SCORES


async def score_champion(
    run: Run,
    champion: Version,
    follower: Follower,
    gpus: dict[str, int],
    secrets: dict[str, str],
    **changes: Any,
) -> dict[str, Any]:
    """Score the champion on the run's held-out samples. Return the report, or its `problem`."""
    launch = next_launch(run, "score", gpus)
    if launch.trainer and run.record.data:
        launch.trainer["class_counts"] = [each or 0 for each in run.record.data.classes.values()]
    launch = replace(launch, keys=replace(launch.keys, champion=champion.folder), **changes)
    await follower.start(launch, secrets)
    await follower.follow()
    scores = await to_thread_shielded(
        run.store.read, report_key(launch.keys.attempt, CHAMPION_SCORES)
    )
    return dict(json.loads(scores or b""))


async def score_champion_here(run: Run, champion: Version) -> dict[str, Any]:
    """Score the champion on this machine's CPU, for a run whose nodes have already ended."""
    if run.record.inputs:
        return {"problem": "its nodes have ended, and the images are not brought to this machine"}
    config, owner = LocalTarget(), Owner(run.lease.confirm, run.lease.confirm)
    cluster = ClusterRecord(id=run.id, kind=config.kind)
    target = backend_of(config.kind).open(cluster, run.store, owner)
    try:
        (node,) = await target.provision(run.job, config)
        await put_runner(node)
        python = await asyncio.to_thread(python_with, needed_modules(run.job, None))
        cluster.setups[node.name] = NodeSetup(python=python, cores=0, has_torch=True)
        follower = Follower(target, cluster, run.store)
        # No record names this node, so its runner has to end by itself if we are killed.
        stop_at = clock.now() + BULK_SECONDS
        here: dict[str, Any] = {"device": "cpu", "backend": "gloo", "env": {}, "stop_at": stop_at}
        # The block is meant for the nodes, and may change their system.
        here["setup"] = None
        return await score_champion(run, champion, follower, target.gpus_by_node(), {}, **here)
    finally:
        target.close()
        await target.teardown()
