"""Scores the stored model, and puts it through the gate."""

from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.infra.lifecycle.finish import pass_verdict, take_scores
from gpuflow.tasks.artifacts import attach_scores
from gpuflow.tasks.stage import stage
from gpuflow.tasks.train import follow_training


@stage("evaluate")
def evaluate(context: RunContext) -> None:
    record = context.run.record
    # A retry must not train again, nor take the attempt that scores a champion for this one.
    if not record.is_trained:
        follow_training(context, until=None)
        record.is_trained = True
    take_scores(context.run)
    if record.metrics:
        attach_scores(record)
    pass_verdict(context)
