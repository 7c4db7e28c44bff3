"""Picks a sweep's best trial, puts that one through the gate, and reports on all."""

from __future__ import annotations

from contextlib import closing

from gpuflow.core.progress import listening, note, tolerated
from gpuflow.core.report.comparison import sweep_page
from gpuflow.core.report.page import store_report
from gpuflow.core.report.words import headline
from gpuflow.core.result import SweepResult
from gpuflow.core.run.log import RunLog
from gpuflow.core.run.record import RunRecord
from gpuflow.core.run.run import Run
from gpuflow.core.store import Store, keys
from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.infra.lifecycle.finish import pass_gate
from gpuflow.tasks.reporting import publish
from gpuflow.tasks.stage import run_as_task
from gpuflow.tasks.trials import Trial, Trials


def note_outcome(trial: Trial, metric: str) -> None:
    assert trial.record is not None
    scores = trial.record.metrics
    if trial.record.status != "completed":
        note(f"{trial} has failed: {trial.record.error or trial.error}")
    elif metric in scores:
        note(f"{trial}: {metric} is {scores[metric]:.6g}")
    else:
        note(f"Warning: {trial} has no {metric}. Its scores are: {', '.join(scores) or 'none'}")


def best_of(trials: Trials, metric: str, better: str) -> Trial | None:
    """Of equals, the first."""
    scores = {
        each.number: each.record.metrics[metric]
        for each in trials.all
        if each.record and each.record.status == "completed" and metric in each.record.metrics
    }
    number = (min if better == "lower" else max)(scores, key=scores.__getitem__, default=None)
    return trials.all[number - 1] if number else None


def judge(store: Store, record: RunRecord) -> RunRecord:
    run, log = Run.take(store, record.run_id, "sweep"), RunLog()
    try:
        with closing(RunContext(run)) as context, listening(log.hear), log.storing(store, run.id):
            run_as_task("gate", lambda: pass_gate(context), run.job.limits.retries, {})
            run.record.finished_at = record.finished_at
            run.save()
            store_report(run)
            publish(run, None)
    finally:
        run.lease.release()
    return run.record


def summed_up(trials: Trials, metric: str, best: Trial | None) -> SweepResult:
    records = [each.record for each in trials.all if each.record]
    for record in records:
        record.warm_until = None
    result = SweepResult(
        sweep_id=trials.sweep_id,
        runs=[record.result() for record in records],
        not_started=[each.settings for each in trials.all if not each.record],
        cost=trials.cost,
        summary=f"No trial has completed with a score named {metric}.",
    )
    if trials.is_interrupted.is_set():
        result.summary = "The sweep was interrupted, so no trial has met the gate."
    elif best and best.record:
        result.best, score = best.record.run_id, best.record.metrics[metric]
        result.summary = f"{best} is the best, with {metric} {score:.6g}. {headline(best.record)}"
    if records:
        with tolerated("The sweep's report could not be stored"):
            page = sweep_page(result.sweep_id, result.summary, records, metric, result.best)
            trials.store.write(
                key := keys.sweep_report(result.sweep_id), page.encode(errors="replace")
            )
            result.report = trials.store.url(key)
    return result
