"""Scores the stored model, and puts it through the gate."""

from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.infra.lifecycle.finish import is_left_to_judge, pass_verdict, take_scores
from gpuflow.infra.lifecycle.teardown import release
from gpuflow.infra.targets.custody import HoldsOnlyCopy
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
    pass_verdict(context.run, context.score_champion)


def needs_no_nodes(context: RunContext) -> bool:
    """Return whether the run has no machines, and none is needed to finish it."""
    record = context.run.record
    has_nodes = context.borrowed is not None and record.open_rental is not None
    if has_nodes or not record.attempts or not is_left_to_judge(context.run):
        return False
    record.is_trained = True
    return True


def has_finished_within_limits(context: RunContext) -> bool:
    """End the machines at a run's limit. Return whether they had finished in our absence."""
    attempt = context.attempt
    if not attempt or not attempt.keeps_disks:
        return False
    try:
        context.wait_regardless(release(context.run, context.cluster))
    except HoldsOnlyCopy:
        # Teardown says so.
        return False
    return needs_no_nodes(context)
