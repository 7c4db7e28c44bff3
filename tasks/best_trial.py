"""Picks a sweep's best trial, puts that one through the gate, and reports on all."""

from __future__ import annotations

from contextlib import closing

from gpuflow.core.errors import BadInput, MayBeRunning
from gpuflow.core.progress import listening, note, tolerated
from gpuflow.core.report.comparison import sweep_page
from gpuflow.core.report.page import store_report
from gpuflow.core.report.words import headline
from gpuflow.core.result import SweepResult
from gpuflow.core.run.lease import is_being_worked_on
from gpuflow.core.run.log import RunLog
from gpuflow.core.run.record import RunRecord, find_record, load_record
from gpuflow.core.run.run import Run
from gpuflow.core.run.sweeps import SweepRecord, ranking_scores
from gpuflow.core.store import Store, keys
from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.infra.lifecycle.finish import pass_gate
from gpuflow.infra.lifecycle.reaper import end_idle_cluster_of, reap_run
from gpuflow.tasks.reporting import log_to_mlflow, publish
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


def best_of(trials: Trials) -> Trial | None:
    """Return the finished trial with the best score. Of equals, it is the first."""
    scores, _ = _scores(trials)
    pick = min if trials.sweep.better == "lower" else max
    best = pick(scores, key=scores.__getitem__, default=None)
    return next((each for each in trials.all if each.record and each.record.run_id == best), None)


def _scores(trials: Trials) -> tuple[dict[str, float], bool]:
    records = (each.record for each in trials.all if each.record)
    finished = [each for each in records if each.status in ("completed", "rejected")]
    return ranking_scores(finished, trials.sweep.metric)


def trials_left_by(store: Store, sweep: SweepRecord) -> Trials:
    """Take stock of a sweep whose process is gone, and end the machines of its trials."""
    run_ids = [each.run_id for each in sweep.trials if each.run_id]
    if sweep.owner.is_provably_alive() or any(is_being_worked_on(store, each) for each in run_ids):
        raise BadInput(f"{sweep.sweep_id} is still running, on {sweep.owner.host}")
    trials = Trials(sweep, store, [])
    for number, entry in enumerate(sweep.trials, 1):
        if record := find_record(store, entry.run_id or ""):
            try:
                reap_run(store, record.run_id, on_end=log_to_mlflow)
                end_idle_cluster_of(store, record := load_record(store, record.run_id))
            except MayBeRunning as error:
                trials.doubts.append(str(error))
        trials.all.append(Trial(number, entry.settings, record=record))
    return trials


def judge(store: Store, record: RunRecord) -> RunRecord:
    if record.verdict:
        return record
    run, log = Run.take(store, record.run_id, "sweep"), RunLog()
    with (
        run.lease,
        closing(RunContext(run)) as context,
        listening(log.hear),
        log.storing(store, run.id),
    ):
        run_as_task(
            "gate", lambda: pass_gate(run, context.score_champion), run.job.limits.retries, {}
        )
        run.record.finished_at = record.finished_at
        run.save()
        store_report(run)
        publish(run, None)
    return run.record


def summed_up(trials: Trials, best: Trial | None) -> SweepResult:
    metric = trials.sweep.metric
    records = [each.record for each in trials.all if each.record]
    for record in records:
        record.warm_until = None
    result = SweepResult(
        sweep_id=trials.sweep.sweep_id,
        runs=[record.result() for record in records],
        not_started=[each.settings for each in trials.all if not each.record],
        cost=trials.cost,
        summary=f"No trial has completed with a score named {metric}.",
    )
    if trials.is_interrupted.is_set():
        result.summary = (
            "The sweep was interrupted, so no trial has met the gate. `gpuflow resume "
            f"{result.sweep_id}` puts the best of those that have finished through it."
        )
    elif best and best.record:
        result.best, (scores, is_validation) = best.record.run_id, _scores(trials)
        score = f"{'validation ' if is_validation else ''}{metric} {scores[result.best]:.6g}"
        result.summary = f"{best} is the best, with {score}. {headline(best.record)}"
    if records:
        with tolerated("The sweep's report could not be stored"):
            page = sweep_page(result.sweep_id, result.summary, records, metric, result.best)
            trials.store.write(
                key := keys.sweep_report(result.sweep_id), page.encode(errors="replace")
            )
            result.report = trials.store.url(key)
    return result
