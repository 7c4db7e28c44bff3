"""Follows training until the model is stored. A retry continues from the last checkpoint."""

from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.tasks.following import follow_training
from gpuflow.tasks.stage import stage


@stage("train")
def train_model(context: RunContext) -> None:
    follow_training(context, until="trained")
