"""Compares a model with the champion and with guessing, as the gate does by default."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from gpuflow.core.job.metrics import direction_of, main_metric
from gpuflow.core.job.retraining import Compare
from gpuflow.core.registry.checks import comparison
from gpuflow.core.result import Check, ClassScores
from gpuflow.core.run.answers import HeldOut
from gpuflow.core.run.record import RunRecord
from gpuflow.training.formats.shards import Dataset
from gpuflow.training.tasks.base import Labels, Outcome, Task
from gpuflow.training.tasks.noise import standard_error

_STANDARD_ERRORS = 2.5
# The noise of a script's scores is not known. These are shares of the champion's score.
_SCORE_MARGIN, _ERROR_MARGIN = 0.02, 0.05
# A champion has collapsed once it has lost this share of its score, or its error has doubled.
_COLLAPSE_SHARE, _COLLAPSE_ERRORS = 0.25, 4


@dataclass(frozen=True)
class ChampionScores:
    metrics: dict[str, float]
    per_class: list[ClassScores] = field(default_factory=list)
    # For the rows of the new model's own answers, if it has answered for those.
    answers: list[float] = field(default_factory=list)


def beats_baseline(
    task: Task, dataset: Dataset, held_out: HeldOut, metrics: dict[str, float]
) -> list[Check]:
    """Check that a model has learnt something, unless the held-out samples cannot tell."""
    labels, answers, base = map(np.asarray, (held_out.labels, held_out.answers, held_out.base))
    known = Labels(dataset.classes, dataset.features)
    if (found := task.beats_baseline(known, Outcome(labels, answers, metrics, base))) is None:
        return []
    passed, guess = found
    failure = f"it is no better than {guess}. gate.baseline: false would pass it"
    return [Check(passed=passed, text=f"it beats {guess}" if passed else failure)]


def compare_within_noise(
    task: Task, record: RunRecord, held_out: HeldOut, champion: ChampionScores
) -> Check:
    """Compare two built-in models by the task's main metric."""
    score = task.main_score
    samples = record.data.samples["test"] if record.data else len(held_out.labels)
    if len(champion.answers) == len(held_out.labels):
        error = standard_error(score, held_out.labels, held_out.answers, champion.answers)
        basis = f"the noise of {samples:,} held-out samples that both have answered"
    else:
        error = math.sqrt(2) * standard_error(score, held_out.labels, held_out.answers)
        basis = "the noise of two scores on different samples"
    noise = _STANDARD_ERRORS * error * math.sqrt(len(held_out.labels) / samples)
    checks = []
    for name, margin in task.margins(record.metrics, champion.metrics, noise, samples).items():
        checks.append(_within(name, margin, basis, record.metrics, champion.metrics))
        basis = "the most that noise excuses"
    return next((each for each in checks if not each.passed), checks[0])


def compare_reported(own: dict[str, float], champions: dict[str, float]) -> Check | None:
    """Compare the main score that both report. Return None if they share none."""
    if (name := main_metric(own.keys() & champions.keys())) is None:
        return None
    size = abs(champions[name])
    is_error = direction_of(name) == "lower"
    margin = _ERROR_MARGIN * size if is_error else _SCORE_MARGIN * max(size, 1)
    return _within(name, margin, "the margin unless gate.compare sets one", own, champions)


def collapse(
    task: Task,
    recorded: ChampionScores,
    today: ChampionScores,
    held_out: HeldOut | None,
    known: list[int],
) -> str | None:
    """Say how far the champion has fallen on today's data, if that is a sign of broken data.

    `known` has the numbers of the classes that it has learnt. It is not blamed for the others.
    """
    name = main_metric(recorded.metrics.keys() & today.metrics.keys())
    if name is None:
        return None
    before, now, error = recorded.metrics[name], today.metrics[name], 0.0
    if held_out and len(today.answers) == len(held_out.labels):
        labels, answers = np.asarray(held_out.labels), np.asarray(today.answers)
        name, score = task.main_metric, task.main_score
        rows = np.isin(labels, known) if task.has_classes else np.ones(len(labels), bool)
        if not rows.any() or name not in recorded.metrics:
            return None
        before, now = recorded.metrics[name], score(labels[rows], answers[rows])
        # The recorded score has noise of its own, and more of it if it had fewer samples.
        then = sum(each.samples for each in recorded.per_class) or rows.sum()
        error = standard_error(score, labels[rows], answers[rows])
        error *= math.sqrt(1 + rows.sum() / then)
        if task.excuses_fall(recorded.metrics, today.metrics):
            return None

    if direction_of(name) == "lower":
        fall, limit = now - before, abs(before)
    else:
        fall, limit = before - now, _COLLAPSE_SHARE * abs(before)
    if fall <= max(limit, _COLLAPSE_ERRORS * error):
        return None
    return (
        f"the champion's {name} has gone from the {before:.4g} that it recorded to {now:.4g} on "
        "this run's data, which may be broken"
    )


def _within(
    name: str, margin: float, basis: str, own: dict[str, float], champions: dict[str, float]
) -> Check:
    check = comparison(Compare(metric=name, tolerance=float(f"{margin:.2g}")), own, champions)
    return Check(passed=check.passed, text=f"{check.text}, {basis}")
