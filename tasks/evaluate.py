"""Scores the stored model, and puts it through the gate."""

import json
from functools import partial
from typing import Any

from gpuflow.core.errors import BadInput
from gpuflow.core.job.schema import runs_own_program
from gpuflow.core.progress import note
from gpuflow.core.registry.gate import CannotScore, pass_through_gate
from gpuflow.core.registry.versions import Version, Versions
from gpuflow.core.report.words import in_full
from gpuflow.core.run.run import MODEL, Run
from gpuflow.core.run.scores import parse_metrics, score
from gpuflow.infra.attempts.champion import score_champion
from gpuflow.infra.attempts.cluster import Cluster
from gpuflow.infra.attempts.evaluation import run_evaluation_script
from gpuflow.infra.attempts.model import model_key
from gpuflow.infra.targets.managed.stages import is_managed
from gpuflow.tasks.artifacts import attach_scores
from gpuflow.tasks.stage import stage
from gpuflow.training.formats.model import DESCRIPTION, METRICS, REPORT


@stage("evaluate")
def evaluate(cluster: Cluster) -> None:
    run = cluster.run
    run.record.model = run.store.url(run.key(MODEL))
    if runs_own_program(run.job):
        _take_scripts_scores(cluster)
    else:
        _score_confusion(run)
    if run.record.metrics:
        note(", ".join(f"{name} {value:.4g}" for name, value in run.record.metrics.items()))
        attach_scores(run.record)
    if run.record.rehearsal:
        run.conclude("completed")
        return
    run.record.verdict = verdict = pass_through_gate(run, partial(_champions_scores, cluster))
    run.conclude("completed" if verdict.passed else "rejected")
    note(in_full(run.record))


def _trainers_report(run: Run) -> dict[str, Any]:
    report: dict[str, Any] = json.loads(run.store.read(model_key(run, REPORT)) or b"")
    return report


def _champions_scores(cluster: Cluster, champion: Version) -> dict[str, float]:
    run = cluster.run
    counted = _trainers_report(run).get("champion", {})
    if counted.get("run_id") != champion.run_id:
        try:
            Versions(run.store, run.record.name).require_model(champion)
        except BadInput as error:
            raise CannotScore(str(error)) from None
        counted = cluster.wait(score_champion(cluster, champion))
    if "problem" in counted:
        raise CannotScore(counted["problem"])
    return score(counted["confusion"], counted["classes"])[0]


def _score_confusion(run: Run) -> None:
    """The ranks have counted their answers already, in the launch that trained them."""
    report, dataset = _trainers_report(run), run.dataset()
    assert dataset is not None
    record = run.record
    record.confusion, record.samples_per_second = report["confusion"], report["samples_per_second"]
    record.metrics, record.per_class = score(report["confusion"], dataset.classes)
    run.store.write(model_key(run, METRICS), json.dumps(record.metrics, indent=1).encode())


def _take_scripts_scores(cluster: Cluster) -> None:
    run = cluster.run
    # A managed job has run the script itself.
    if run.job.evaluate.script and not is_managed(cluster):
        if run.record.rehearsal and run.store.children(run.key(MODEL)) == [DESCRIPTION]:
            note("Rehearsal: evaluate.script is not run, as training stopped before it saved")
            return
        cluster.wait(run_evaluation_script(cluster))
    if (written := run.store.read(model_key(run, METRICS))) is None:
        note(f"No scores: there is no evaluate.script, and no {METRICS} in the output folder")
    else:
        run.record.metrics = parse_metrics(written, f"The script's {METRICS}")
