"""Scores a run's stored model and puts it through the gate, for the flow and for the reaper."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, repeat
from typing import Any

from gpuflow.core.errors import BadInput, GpuflowError
from gpuflow.core.job.metrics import is_loss, main_metric
from gpuflow.core.job.schema import runs_in_workspace, runs_own_program
from gpuflow.core.progress import note, tolerated
from gpuflow.core.registry.comparison import ChampionScores
from gpuflow.core.registry.gate import pass_through_gate, status_after
from gpuflow.core.registry.judging import CannotScore
from gpuflow.core.registry.versions import Version, Versions
from gpuflow.core.report.charts import picture_url
from gpuflow.core.report.words import in_full, scores_line
from gpuflow.core.run.answers import find_answers, store_answers
from gpuflow.core.run.data_summary import summary_of
from gpuflow.core.run.record import Exchange, Mistake, Reply
from gpuflow.core.run.run import Run
from gpuflow.core.run.scores import parse_metrics, score
from gpuflow.core.store import keys
from gpuflow.infra.attempts.launch import describe_model
from gpuflow.training.formats.model import (
    ANSWERS,
    CHAMPION_METRICS,
    EXAMPLES,
    METRICS,
    REPORT,
    TRAINERS_SCORES,
)

# Scores a champion that the run's nodes have not scored. It returns totals, or else a `problem`.
LateScorer = Callable[[Version], dict[str, Any]]


def take_scores(run: Run) -> None:
    if runs_in_workspace(run.job):
        # A notebook or JAR has no runner to write this.
        run.store.write(keys.model_description(run.id), describe_model(run, None).dump())
    if not run.has_model():
        # So that `resume` trains on from the last checkpoint.
        run.record.is_trained = False
        raise GpuflowError("The job has succeeded, and left no model")
    run.record.model = run.store.url(run.key(keys.MODEL))
    if runs_own_program(run.job):
        _take_scripts_scores(run)
    else:
        _take_trainers_scores(run)
    if run.record.metrics:
        note(scores_line(run.record))


def is_left_to_judge(run: Run) -> bool:
    """Return whether the nodes have done all their work, so that only the gate is left."""
    if run.record.is_trained:
        return True
    # A stored model is all of the work, unless a script has yet to score it.
    return not run.record.job.get("evaluate", {}).get("script") and run.has_model()


def pass_verdict(run: Run, score_late: LateScorer) -> None:
    """Conclude the run by the gate's verdict. Of a sweep's trials, only the best meets the gate."""
    if run.record.rehearsal or run.record.sweep:
        run.conclude("completed")
    else:
        pass_gate(run, score_late)


def pass_gate(run: Run, score_late: LateScorer) -> None:
    """Put the run's model through the gate. It is safe to repeat."""
    verdict = pass_through_gate(run, partial(_champions_scores, run, score_late))
    run.record.verdict = verdict
    run.conclude(status_after(run, verdict))
    note(in_full(run.record))


def _trainers_report(run: Run) -> dict[str, Any]:
    report: dict[str, Any] = json.loads(run.store.read(_model_key(run, REPORT)) or b"")
    return report


def _champions_scores(run: Run, score_late: LateScorer, champion: Version) -> ChampionScores:
    if runs_own_program(run.job):
        return _evaluated_champion(run, champion)
    held_out = find_answers(run.store, run.id)
    counted = _trainers_report(run).get("champion", {})
    counted["answers"] = held_out.champion if held_out else []
    if counted.get("run_id") != champion.run_id:
        try:
            Versions(run.store, run.record.name).require_model(champion)
        except BadInput as error:
            raise CannotScore(str(error)) from None
        counted = score_late(champion)
        for exchange, reply in zip(
            run.record.exchanges, _replies(counted, "written"), strict=False
        ):
            exchange.champion = reply
    if "problem" in counted:
        raise CannotScore(counted["problem"])
    return ChampionScores(
        *score(run.job.train.kind, counted, counted["classes"]), counted["answers"]
    )


def _replies(found: dict[str, Any], key: str) -> Iterator[Reply | None]:
    """Yield what a model has written for each prompt, and then None without end."""
    return chain(map(Reply.model_validate, found.get(key, ())), repeat(None))


def _evaluated_champion(run: Run, champion: Version) -> ChampionScores:
    """Return what evaluate.script has made of the champion, after it had scored the new model."""
    found = json.loads(run.store.read(run.key(keys.CHAMPION_METRICS)) or "{}")
    if found.get("run_id") != champion.run_id:
        raise CannotScore("it became the champion after this run had begun")
    if "problem" in found:
        raise CannotScore(found["problem"])
    try:
        metrics = parse_metrics(found["metrics"].encode(), f"The champion's {METRICS}")
    except GpuflowError as error:
        raise CannotScore(str(error)) from None
    return ChampionScores({name: value for name, value in metrics.items() if math.isfinite(value)})


def _model_key(run: Run, name: str) -> str:
    return keys.of_run(run.id, keys.MODEL, name)


def _take_trainers_scores(run: Run) -> None:
    """Copy into the record the scores that the trainer computed at the end of training."""
    report, dataset = _trainers_report(run), run.dataset()
    assert dataset is not None
    record = run.record
    record.data = summary_of(dataset, report.get("class_counts"), report.get("split_sizes"))
    record.confusion, record.best_epoch = report.get("confusion"), report.get("best_epoch")
    record.samples_per_second = report["samples_per_second"]
    record.tokens_per_second = report.get("tokens_per_second")
    record.metrics, record.per_class = score(run.job.train.kind, report, dataset.classes)
    if "base" in report:
        record.base_metrics = run.job.train.kind.metrics_of(report["base"])
    run.store.write(_model_key(run, METRICS), json.dumps(record.metrics, indent=1).encode())
    if rounds := report.get("validation"):
        scores = rounds[(record.best_epoch or len(rounds)) - 1].items()
        record.validation = {k: v for k, v in scores if k != "step" and math.isfinite(v)}
    if written := run.store.read(_model_key(run, ANSWERS)):
        store_answers(run.store, run.id, written)
        run.store.delete(_model_key(run, ANSWERS))
    if written := run.store.read(_model_key(run, EXAMPLES)):
        examples = json.loads(written)
        record.scatter = [(label, value) for label, value in examples.get("scatter", ())]
        others = (_replies(examples, f"written_by_{name}") for name in ("base", "champion"))
        record.exchanges = [
            Exchange(**each, own=Reply(**each), base=base, champion=champion)
            for each, base, champion in zip(examples.get("written", ()), *others, strict=False)
        ]
        record.mistakes = [
            Mistake(
                **each,
                picture=picture_url(each["size"], each["pixels"]) if "pixels" in each else None,
            )
            for each in examples.get("mistakes", ())
        ]
        run.save()
        run.store.delete(_model_key(run, EXAMPLES))


def _take_scripts_scores(run: Run) -> None:
    run.record.data = summary_of(dataset) if (dataset := run.dataset()) else None
    reported: dict[str, float] = {}
    if (written := run.store.read(_model_key(run, METRICS))) is not None:
        reported = parse_metrics(written, f"The script's {METRICS}")
    elif (written := run.store.read(_model_key(run, TRAINERS_SCORES))) is not None:
        # It was not written for us, so its faults do not fail the run.
        with tolerated("No scores"):
            reported = parse_metrics(written, f"The script's {TRAINERS_SCORES}")
    else:
        note(f"No scores: there is no evaluate.script, and no {METRICS} in the output folder")
    run.record.metrics = {name: value for name, value in reported.items() if math.isfinite(value)}
    for name in sorted(reported.keys() - run.record.metrics.keys()):
        note(f"Warning: {name} is {reported[name]}, which counts as not reported")
    run.record.not_finite = _signs_of_divergence(run, reported)
    if written := run.store.read(_model_key(run, CHAMPION_METRICS)):
        run.store.write(run.key(keys.CHAMPION_METRICS), written)
        run.store.delete(_model_key(run, CHAMPION_METRICS))


def _signs_of_divergence(run: Run, reported: dict[str, float]) -> list[str]:
    description = json.loads(run.store.read(keys.model_description(run.id)) or "{}")
    files = description.get("not_finite", ())
    signs = [f"{name} holds weights that are NaN or infinite" for name in files]
    main = main_metric(reported)
    signs += [
        f"{name} is {value}"
        for name, value in reported.items()
        if not math.isfinite(value) and (name == main or is_loss(name))
    ]
    # With a sound score, the weights may be those of an earlier, better step.
    if main is None:
        losses = filter(is_loss, run.record.history.not_finite)
        signs += [f"the last {name} that was logged is NaN or infinite" for name in losses]
    return signs
