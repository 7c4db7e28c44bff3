"""Compares a model with the champion if the job names no metric, and sees a champion collapse."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from gpuflow.core.job.metrics import direction_of, main_metric
from gpuflow.core.job.retraining import Compare
from gpuflow.core.registry.checks import comparison
from gpuflow.core.registry.noise import macro_f1, rmse, standard_error
from gpuflow.core.result import Check, ClassScores
from gpuflow.core.run.answers import HeldOut
from gpuflow.core.run.record import RunRecord

_STANDARD_ERRORS = 2.5
# Two trainings differ by about so much, however many samples score them. For rmse it is a share.
_LEAST_MARGIN = 0.01
# With enough samples for one of them to count little, no noise excuses a fall of 10 points.
_WIDEST_MARGIN, _ENOUGH_SAMPLES = 0.09, 50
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


def compare_within_noise(record: RunRecord, held_out: HeldOut, champion: ChampionScores) -> Check:
    """Compare two built-in models by macro F1, or by rmse."""
    name, score = ("f1", macro_f1) if record.per_class else ("rmse", rmse)
    samples = record.data.samples["test"] if record.data else len(held_out.labels)
    if len(champion.answers) == len(held_out.labels):
        error = standard_error(score, held_out.labels, held_out.answers, champion.answers)
        basis = f"the noise of {samples:,} held-out samples that both have answered"
    else:
        error = math.sqrt(2) * standard_error(score, held_out.labels, held_out.answers)
        basis = "the noise of two scores on different samples"
    margin = _STANDARD_ERRORS * error * math.sqrt(len(held_out.labels) / samples)
    if name == "rmse":
        margin = max(margin, _LEAST_MARGIN * champion.metrics[name])
    else:
        margin = max(margin, _LEAST_MARGIN)
        margin = min(margin, _WIDEST_MARGIN) if samples >= _ENOUGH_SAMPLES else margin
    check = _within(name, margin, basis, record.metrics, champion.metrics)
    has_fallen = record.metrics[name] < champion.metrics[name]
    if name == "f1" and check.passed and has_fallen and samples >= _ENOUGH_SAMPLES:
        # Mistakes on a common class move the macro average less than they move the accuracy.
        basis = "the most that noise excuses"
        accuracy = _within("accuracy", _WIDEST_MARGIN, basis, record.metrics, champion.metrics)
        return check if accuracy.passed else accuracy
    return check


def compare_reported(own: dict[str, float], champions: dict[str, float]) -> Check | None:
    """Compare the main score that both report. Return None if they share none."""
    if (name := main_metric(own.keys() & champions.keys())) is None:
        return None
    size = abs(champions[name])
    is_error = direction_of(name) == "lower"
    margin = _ERROR_MARGIN * size if is_error else _SCORE_MARGIN * max(size, 1)
    return _within(name, margin, "the margin unless gate.compare sets one", own, champions)


def collapse(
    recorded: ChampionScores, today: ChampionScores, held_out: HeldOut | None, known: list[int]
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
        name, score = ("f1", macro_f1) if today.per_class else ("rmse", rmse)
        rows = np.isin(labels, known) if today.per_class else np.ones(len(labels), bool)
        if not rows.any() or name not in recorded.metrics:
            return None
        before, now = recorded.metrics[name], score(labels[rows], answers[rows])
        # The recorded score has noise of its own, and more of it if it had fewer samples.
        then = sum(each.samples for each in recorded.per_class) or rows.sum()
        error = standard_error(score, labels[rows], answers[rows])
        error *= math.sqrt(1 + rows.sum() / then)
        if name == "rmse" and today.metrics["r2"] > recorded.metrics["r2"] / 2:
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
