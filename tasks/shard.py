"""Deals the shards out to the nodes."""

from gpuflow.core.errors import BadInput, GpuflowError
from gpuflow.core.progress import note
from gpuflow.core.run.run import DATASET
from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.attempts.on_nodes import survey_nodes
from gpuflow.infra.attempts.shards import ShardsDamaged, deal_shards
from gpuflow.infra.targets.managed.stages import leave_shards
from gpuflow.tasks.prepare import dataset_for
from gpuflow.tasks.stage import UNDERWAY, stage
from gpuflow.training.formats.shards import Dataset


@stage("shard", managed=leave_shards)
def shard(cluster: Cluster) -> None:
    if cluster.is_underway:
        note(UNDERWAY)
    elif cluster.run.dataset() is None and not cluster.run.job.data.on_nodes:
        note("Nothing to do: the job has no data.source")
    else:
        supply_data(cluster)


def supply_data(cluster: Cluster) -> None:
    if cluster.run.job.data.on_nodes:
        cluster.wait(survey_nodes(cluster))
        return
    if (dataset := cluster.run.dataset()) is None:
        return
    try:
        cluster.wait(deal_shards(cluster, dataset))
    except ShardsDamaged as damage:
        note(f"{damage}, and will be cut again")
        cluster.wait(deal_shards(cluster, _cut_again(cluster, dataset)))


def _cut_again(cluster: Cluster, before: Dataset) -> Dataset:
    run = cluster.run
    try:
        dataset = dataset_for(run.job, run.store, run.record.rehearsal)
    except BadInput as error:
        raise GpuflowError(f"The run's shards cannot be cut again: {error}") from None
    if dataset.version != before.version:
        raise GpuflowError(
            f"The run's shards cannot be cut again, as {before.source} has changed since it began. "
            "Start a new run."
        )
    run.store.write(run.key(DATASET), dataset.dump())
    return dataset
