"""Defines the training flow."""

from pathlib import Path
from typing import Any

from gpuflow.core import Job, RunResult
from gpuflow.core.errors import MustEnd
from gpuflow.core.run.run import Options
from gpuflow.core.store import open_store
from gpuflow.flows.api import final_state, flow_with_api
from gpuflow.tasks import RunContext
from gpuflow.tasks.evaluate import evaluate, has_finished_within_limits, needs_no_nodes
from gpuflow.tasks.install_drivers import install_drivers
from gpuflow.tasks.ownership import (
    attached_run,
    count_loss,
    joined_run,
    logged,
    new_run,
    resumed_run,
)
from gpuflow.tasks.prepare import prepare
from gpuflow.tasks.provision import provision
from gpuflow.tasks.reboot_and_verify import reboot_and_verify
from gpuflow.tasks.restarts import take_earlier_run
from gpuflow.tasks.shard import shard
from gpuflow.tasks.stage import recoveries
from gpuflow.tasks.train import train_model


@flow_with_api("distributed-training")
def train(
    job: Job | Path,
    overrides: dict[str, Any] | None = None,
    rehearse: bool = False,
    keep: str | None = None,
    skip_unchanged: bool | None = None,
    shipment: str | None = None,
    detach: bool = False,
    warm: str | None = None,
) -> RunResult:
    """Train a model as the job describes, and leave nothing running.

    Args:
        job: The job, or the path of its file.
        overrides: Fields to change for this run, as in {"train.lr": 0.01}.
        rehearse: Run a few steps on this machine instead.
        keep: After a failure, hold the nodes so long, as in 30m.
        skip_unchanged: Skip if an earlier run had the same data, code and settings. By default
            only scheduled runs do.
        shipment: Where `gpuflow deploy` has put the job's code, in the store.
        detach: Return once training is under way. `gpuflow attach` or the reaper finishes the run.
        warm: Keep the machines so long after the run, for the next one with the same target.
    """
    options = Options.parse(keep or None, warm or None, detach)
    with logged() as log:
        if earlier := take_earlier_run(job, overrides):
            owned = joined_run(earlier, log, options)
        else:
            prepared = prepare(job, overrides, rehearse, skip_unchanged, shipment, options)
            owned = new_run(prepared, log, options)
        # However this block is left, teardown runs and the outcome is recorded.
        with owned as context:
            if context.run.record.status == "running":
                run_stages(context)
    return final_state(context.run.record.result())


@flow_with_api("resume-training")
def resume(
    run_id: str, store: str | None = None, overrides: dict[str, Any] | None = None
) -> RunResult:
    """Finish a run that failed, was cancelled or lost its owner."""
    with logged() as log, resumed_run(open_store(store), run_id, overrides, log) as context:
        run_stages(context)
    return final_state(context.run.record.result())


@flow_with_api("attach-training")
def attach(run_id: str, store: str | None = None, detach: bool = False) -> RunResult:
    """Follow a run to its end and finish it, or with `detach` only see that it trains."""
    with logged() as log, attached_run(open_store(store), run_id, log, detach) as context:
        count_loss(context)
        run_stages(context)
    return final_state(context.run.record.result())


def run_stages(context: RunContext) -> None:
    if needs_no_nodes(context):
        return evaluate(context)
    try:
        _run_on_nodes(context)
    except MustEnd:
        if not has_finished_within_limits(context):
            raise
        evaluate(context)


def _run_on_nodes(context: RunContext) -> None:
    # A lost node sends the run back to provision. Each stage skips what is already done.
    for attempt in recoveries(context):
        with attempt:
            provision(context)
            install_drivers(context)
            reboot_and_verify(context)
            shard(context)
            if context.run.detaches:
                return
            train_model(context)
            evaluate(context)
