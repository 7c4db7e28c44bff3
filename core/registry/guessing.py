"""Checks that a built-in model has learnt something: it must beat the trivial answer."""

from __future__ import annotations

import math

import numpy as np

from gpuflow.core.registry.noise import rmse, standard_error
from gpuflow.core.result import Check
from gpuflow.core.run.answers import HeldOut
from gpuflow.core.run.record import RunRecord

# A model that has learnt nothing gets past each test once in 200 times.
_CHANCE, _STANDARD_ERRORS = 0.005, 2.58
_SIMULATIONS = 2000
_REMEDY = ". gate.baseline: false would pass it"


def beats_guessing(record: RunRecord, held_out: HeldOut, mean_label: float | None) -> list[Check]:
    """Return the check, or none where the held-out samples cannot tell.

    `mean_label` is that of a regression's training samples.
    """
    labels, answers = np.asarray(held_out.labels), np.asarray(held_out.answers)
    if len(np.unique(labels)) < 2:
        return []
    if mean_label is None:
        return [_beats_commonest(record, labels.astype(int), answers.astype(int))]
    means = np.full(len(labels), mean_label)
    trivial, own = rmse(labels, means), rmse(labels, answers)
    noise = _STANDARD_ERRORS * standard_error(rmse, labels, answers, means)
    # Among very few samples nothing is beyond noise, so half of the variance is always enough.
    bar = max(trivial - noise, trivial / math.sqrt(2))
    if own < bar:
        text = f"it beats always saying the mean: its rmse is {own:.4g}, and that has {trivial:.4g}"
        return [Check(passed=True, text=text)]
    text = (
        f"it is no better than always saying the mean, {mean_label:.4g}: its rmse is {own:.4g}, "
        f"and has to be under {bar:.4g}{_REMEDY}"
    )
    return [Check(passed=False, text=text)]


def _beats_commonest(record: RunRecord, labels: np.ndarray, answers: np.ndarray) -> Check:
    """Compare the classes' mean recall with what answers that ignore the input can reach."""
    classes, sizes = np.unique(labels, return_counts=True)
    length = int(max(labels.max(), answers.max())) + 1
    right = np.bincount(labels[labels == answers], minlength=length)[classes]
    shares = np.bincount(answers, minlength=length)[classes] / len(answers)
    own, trivial = float((right / sizes).mean()), 1 / len(classes)

    dice = np.random.default_rng(0)
    lucky = [(dice.binomial(sizes, shares) / sizes).mean() for _ in range(_SIMULATIONS)]
    # Among very few samples nothing is beyond luck, so half of the way to 1 is always enough.
    bar = min(max(float(np.quantile(lucky, 1 - _CHANCE)), trivial), (1 + trivial) / 2)
    commonest = record.per_class[classes[sizes.argmax()]].name
    if own > bar + 1e-9:
        text = f"its macro recall is {own:.4g}, and that has {trivial:.4g}"
        return Check(passed=True, text=f"it beats always saying {commonest}: {text}")

    # A rare class may be found well by its probability, and yet never be the likelier of two.
    if len(record.per_class) == 2 and (auc := record.metrics.get("auc")):
        noise = _STANDARD_ERRORS * math.sqrt((sizes.sum() + 1) / (12 * sizes.prod()))
        is_as_accurate = right.sum() >= sizes.max() - math.sqrt(sizes.min())
        if auc > 0.5 + noise and is_as_accurate and sizes.max() >= 2 * sizes.min():
            text = f"its auc is {auc:.4g}, and that has 0.5"
            return Check(passed=True, text=f"it beats always saying {commonest}: {text}")
    return Check(
        passed=False,
        text=f"it is no better than always saying {commonest}: its macro recall is {own:.4g}, "
        f"and has to be over {bar:.4g}{_REMEDY}",
    )
