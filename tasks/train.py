"""Trains on all nodes. A retry continues from the last whole checkpoint."""

from prefect.runtime import task_run

from gpuflow.core.progress import note
from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.attempts.model import is_model_stored
from gpuflow.infra.attempts.training import Training
from gpuflow.infra.targets.managed.stages import await_model
from gpuflow.tasks.shard import supply_data
from gpuflow.tasks.stage import stage


@stage("train", managed=await_model)
def train_model(cluster: Cluster) -> None:
    training = Training.left_open(cluster)
    if training is not None and not cluster.wait(training.is_sound()):
        cluster.wait(training.close())
    if is_model_stored(cluster.run):
        note("Nothing to do: the model is in the store")
        return
    # Taken anew, so that what the nodes have printed is relayed from the start.
    training = Training.left_open(cluster)
    if training is None:
        if task_run.run_count > 1:
            supply_data(cluster)
        training = cluster.wait(Training.start(cluster))
    cluster.wait(training.finish())
