"""Starts the runners, and waits until each node has its data and has been set up."""

from gpuflow.core.progress import note
from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.tasks.stage import stage
from gpuflow.tasks.train import follow_training


@stage("shard")
def shard(context: RunContext) -> None:
    if context.run.job.data.source is None and not context.run.job.inputs:
        note("No shards to send: the job has no data.source")
    follow_training(context, until="sharded")
