"""Follows the runners, which go from shards to scores by themselves, until the model is stored."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from gpuflow.core.errors import BadInput, GpuflowError, NeedsNewRun, NoCapacity, NodeLost, TryAgain
from gpuflow.core.job.schema import runs_own_program, uses_transformers
from gpuflow.core.progress import note
from gpuflow.core.run.run import Run
from gpuflow.core.store import keys
from gpuflow.data.left_out import explain_missing_file
from gpuflow.infra.attempts.follow import ShardsDamaged
from gpuflow.infra.attempts.launch import next_launch
from gpuflow.infra.attempts.on_nodes import survey_nodes
from gpuflow.infra.attempts.shards import remove_damaged
from gpuflow.infra.lifecycle.cluster import Cluster
from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.tasks.base_model import base_model_of
from gpuflow.tasks.prepare import dataset_for
from gpuflow.tasks.stage import stage
from gpuflow.training.formats.events import Milestone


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
            _shard_again(context.run)
            context.wait(follow())
    except (TryAgain, NoCapacity) as error:
        if cluster.nodes or cluster.follower.is_following:
            raise
        # A scheduler's machines have ended with the job, so the run has to provision again.
        raise NodeLost(str(error)) from None
    except GpuflowError as error:
        if type(error) is GpuflowError and (hint := _left_out_file(context.run, str(error))):
            raise NeedsNewRun(f"{error}\n{hint} Then start a new run.") from None
        raise


def _left_out_file(run: Run, error: str) -> str | None:
    with suppress(GpuflowError, OSError):
        if code := run.store.read(run.key(keys.CODE)):
            return explain_missing_file(run.job, code, error)
    return None


async def _follow(
    run: Run, cluster: Cluster, secrets: Callable[[], dict[str, str]], until: Milestone | None
) -> None:
    if not cluster.follower.is_following:
        if not cluster.nodes:
            raise TryAgain("The job has ended")
        if run.job.data.on_nodes and not runs_own_program(run.job):
            await survey_nodes(run, cluster.nodes, cluster.record.setups)
        run.record.is_trained = False
        launch = next_launch(run, "train", cluster.target.gpus_by_node())
        await cluster.follower.start(launch, secrets())
    await cluster.follower.follow(until)


def _shard_again(run: Run) -> None:
    before = run.dataset()
    assert before is not None
    try:
        job, key = run.job, run.record.pretrained
        base = base_model_of(job, run.store, key) if uses_transformers(job) else None
        dataset, _ = dataset_for(job, run.store, run.record.rehearsal, base)
    except BadInput as error:
        raise GpuflowError(f"The run's shards cannot be made again: {error}") from None
    if dataset.version != before.version:
        raise GpuflowError(
            f"The run's shards cannot be made again, as {before.source} has changed since it "
            "began. Start a new run."
        )
    run.store.write(run.key(keys.DATASET), dataset.dump())
