"""One attempt at training, from restoring a checkpoint to storing the model."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from gpuflow.core.concurrency import alongside, on_all
from gpuflow.core.errors import GpuflowError, NodeLost, Unreachable
from gpuflow.core.job.rehearsal import REHEARSAL_SECONDS
from gpuflow.core.job.schema import runs_own_program
from gpuflow.core.progress import note
from gpuflow.core.registry.gate import champion_for_nodes
from gpuflow.core.run.record import Attempt
from gpuflow.infra.attempts.champion import send_champion
from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.attempts.collect import Collector
from gpuflow.infra.attempts.follow import Follower
from gpuflow.infra.attempts.launch import attempt_dir, begin_attempt, launch, nodes_of
from gpuflow.infra.attempts.model import is_model_stored, store_model
from gpuflow.infra.attempts.programs import (
    checkpoint_dir,
    output_dir,
    pretrained_path,
    trainer_program,
    users_program,
)
from gpuflow.infra.attempts.restore import restore_for_script, restore_for_trainer
from gpuflow.infra.attempts.shards import data_dir
from gpuflow.infra.remote.commands import remove, run_checked
from gpuflow.infra.remote.node import BULK_SECONDS, Node
from gpuflow.training.formats.spec import SAVE_REQUEST


class Training:
    def __init__(self, cluster: Cluster, attempt: Attempt) -> None:
        self._cluster, self._attempt = cluster, attempt
        self._is_script = runs_own_program(cluster.run.job)
        self._collector = Collector(cluster, attempt, self._is_script)
        self._follower = Follower(cluster, attempt, self._collector.hear)

    @classmethod
    def left_open(cls, cluster: Cluster) -> Training | None:
        attempt = cluster.run.record.attempt
        is_open = attempt is not None and attempt.purpose == "train" and not attempt.closed
        return cls(cluster, attempt) if attempt and is_open else None

    @classmethod
    async def start(cls, cluster: Cluster) -> Training:
        run = cluster.run
        run.record.trainings += 1
        attempt = begin_attempt(cluster, "train", cluster.nodes)
        if champion := champion_for_nodes(run):
            await send_champion(cluster, cluster.nodes, champion)
        if runs_own_program(run.job):
            await on_all(cluster.nodes, lambda node: make_folders(cluster, node))
            await restore_for_script(cluster, attempt)
            program = users_program(cluster)
        else:
            dataset, first = run.dataset(), cluster.nodes[0]
            assert dataset is not None
            restored_ranks = await restore_for_trainer(cluster, attempt)
            if run.record.pretrained and not restored_ranks:
                await cluster.send(first, run.record.pretrained, pretrained_path(first))
            program = trainer_program(cluster, attempt, dataset, restored_ranks)
        await launch(cluster, attempt, program)
        return cls(cluster, attempt)

    async def is_sound(self) -> bool:
        """Whether it still runs, or has succeeded, on every one of its nodes."""
        nodes = nodes_of(self._cluster, self._attempt)
        try:
            await on_all(nodes, lambda node: self._follower.probe(node, relay=False))
        except (NodeLost, Unreachable):
            raise
        except GpuflowError:
            return False
        return len(nodes) == len(self._attempt.nodes) and self._follower.cause() is None

    async def finish(self) -> None:
        """Follow it to its end and store the model, or close it and raise why it failed."""
        try:
            await alongside(self._follow(), self._collector.keep_collecting())
        except NodeLost:
            # It may be only our link that is down. Provisioning finds out, and closes it if not.
            raise
        except GpuflowError:
            await self.close()
            raise
        await self.close(model_wanted=True)

    async def close(self, model_wanted: bool = False) -> None:
        """End its processes, and store what they left: the last checkpoint, and any model."""
        cluster, run = self._cluster, self._cluster.run
        # An owner whose processes were ended by `down` must not mistake that for a fault.
        await asyncio.to_thread(run.lease.confirm)
        nodes = nodes_of(cluster, self._attempt)
        await on_all(nodes, self._stop)
        succeeded = self._follower.succeeded
        if self._is_script:
            await on_all(nodes, lambda node: self._settle(node, succeeded))
        if (model_wanted or succeeded) and not is_model_stored(run):
            await store_model(cluster)
        stored = await self._collector.collect(ended=True, succeeded=succeeded)
        self._attempt.closed = True
        run.save()
        if stored:
            await on_all(nodes, self._tidy)

    async def _follow(self) -> None:
        run = self._cluster.run
        if run.record.rehearsal and self._is_script:
            if not await self._follower.follow(REHEARSAL_SECONDS):
                ran = f"ran {REHEARSAL_SECONDS}s with no failure"
                note(f"Rehearsal: stopping the program, which {ran}")
        elif not await self._follower.follow(until=run.budget.is_last_save_due):
            note("A limit is near, so training ends with its last checkpoint stored")
            if self._is_script or not await self._save_now():
                raise run.budget.reached()

    async def _save_now(self) -> bool:
        """Have the built-in trainer save. Returns whether training has finished meanwhile."""
        first = nodes_of(self._cluster, self._attempt)[0]
        step = self._follower.journals[first].latest.get("progress", {}).get("step", 0)
        await first.run(["touch", f"{attempt_dir(first, self._attempt)}/{SAVE_REQUEST}"])
        return await self._follower.follow(until=lambda: self._collector.stored_step >= step)

    async def _stop(self, node: Node) -> None:
        with suppress(GpuflowError):
            await node.end_processes()
            await self._follower.catch_up(node, relay=False)

    async def _settle(self, node: Node, succeeded: bool) -> None:
        request = {"attempt": attempt_dir(node, self._attempt), "folder": checkpoint_dir(node)}
        try:
            await self._cluster.ask(node, "settle", BULK_SECONDS, succeeded=succeeded, **request)
            await self._follower.catch_up(node)
        except GpuflowError as error:
            note(f"The last save could not be looked at: {error}")

    async def _tidy(self, node: Node) -> None:
        with suppress(GpuflowError):
            await remove(node, attempt_dir(node, self._attempt))


async def make_folders(cluster: Cluster, node: Node) -> None:
    """Those that the user's program is told of."""
    data = [] if cluster.run.job.data.on_nodes else [data_dir(cluster, node)]
    folders = [output_dir(node), checkpoint_dir(node), *data]
    await run_checked(node, ["mkdir", "-p", *folders], "making folders")
