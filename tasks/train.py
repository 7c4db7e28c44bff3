"""Follows the runners, which go from shards to scores by themselves, until the model is stored."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from gpuflow.core.errors import BadInput, GpuflowError, NeedsNewRun, NoCapacity, NodeLost, TryAgain
from gpuflow.core.job.schema import overridden, runs_own_program, uses_transformers
from gpuflow.core.progress import note
from gpuflow.core.run.run import Run
from gpuflow.core.store import keys
from gpuflow.data.left_out import explain_missing_file, explain_relative_import
from gpuflow.data.pinning import pin_input
from gpuflow.infra.attempts.follow import ShardsDamaged
from gpuflow.infra.attempts.launch import next_launch
from gpuflow.infra.attempts.on_nodes import survey_nodes
from gpuflow.infra.attempts.shards import remove_damaged
from gpuflow.infra.lifecycle.cluster import Cluster
from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.infra.lifecycle.growth import follow_and_grow
from gpuflow.tasks.base_model import base_model_of
from gpuflow.tasks.prepare import dataset_for
from gpuflow.tasks.stage import stage
from gpuflow.training.formats.events import Milestone
from gpuflow.training.formats.inputs import listing_key


@stage("train")
def train_model(context: RunContext) -> None:
    follow_training(context, until="trained")


def follow_training(context: RunContext, until: Milestone | None) -> None:
    """Start an attempt if none is running. A new one goes on from what the store has."""
    cluster = context.cluster
    follow = partial(_follow, context.run, cluster, lambda: context.secrets, until)
    try:
        try:
            context.wait(follow())
        except ShardsDamaged as damage:
            if not remove_damaged(context.run.store, damage.names):
                raise
            note(f"{damage}, and will be made again")
            _store_inputs_again(context.run, damage.names)
            if context.run.job.data.source:
                _shard_again(context.run)
            context.wait(follow())
    except (TryAgain, NoCapacity) as error:
        if cluster.nodes or cluster.follower.is_following:
            raise
        # A scheduler's machines have ended with the job, so the run has to provision again.
        raise NodeLost(str(error)) from None
    except GpuflowError as error:
        if type(error) is GpuflowError and (hint := _hint_for(context.run, str(error))):
            raise NeedsNewRun(f"{error}\n{hint} Then start a new run.") from None
        raise


def _hint_for(run: Run, error: str) -> str | None:
    if hint := explain_relative_import(run.job, error):
        return hint
    with suppress(GpuflowError, OSError):
        if code := run.store.read(run.key(keys.CODE)):
            return explain_missing_file(run.job, code, error)
    return None


async def _follow(
    run: Run, cluster: Cluster, secrets: Callable[[], dict[str, str]], until: Milestone | None
) -> None:
    while True:
        if not cluster.follower.is_following:
            await _start(run, cluster, secrets())
        if until != "trained" or not cluster.is_short_of_nodes:
            return await cluster.follower.follow(until)
        if not await follow_and_grow(run, cluster, secrets):
            return None


async def _start(run: Run, cluster: Cluster, secrets: dict[str, str]) -> None:
    if not cluster.nodes:
        raise TryAgain("The job has ended")
    if run.job.data.on_nodes and not runs_own_program(run.job):
        await survey_nodes(run, cluster.nodes, cluster.record.setups)
    run.record.is_trained = False
    launch = next_launch(run, "train", cluster.target.gpus_by_node())
    await cluster.follower.start(launch, secrets)


def _store_inputs_again(run: Run, damaged: list[str]) -> None:
    for at, before in enumerate(run.record.inputs):
        if set(damaged).isdisjoint(before.shards):
            continue
        pin = pin_input(before.name, run.job.inputs[before.name], run.store, None)
        if pin.input.version != before.version:
            raise GpuflowError(
                f"{before.field} cannot be stored again, as {before.source} has changed since the "
                "run began. Start a new run."
            )
        run.store.write(listing_key(run.key(keys.INPUTS), before.name), pin.listing.dump())
        run.record.inputs[at] = pin.input


def _shard_again(run: Run) -> None:
    before = run.dataset()
    assert before is not None
    try:
        job, key = run.job, run.record.pretrained
        base = base_model_of(job, run.store, key) if uses_transformers(job) else None
        # It has shards in the store, so the nodes have not made them.
        job = overridden(job, {"data.shard_on": "controller"})
        dataset, _ = dataset_for(job, run.store, run.record.rehearsal, base)
    except BadInput as error:
        raise GpuflowError(f"The run's shards cannot be made again: {error}") from None
    if dataset.version != before.version:
        raise GpuflowError(
            f"The run's shards cannot be made again, as {before.source} has changed since it "
            "began. Start a new run."
        )
    run.store.write(run.key(keys.DATASET), dataset.dump())
